import { useState } from "preact/hooks";
import { change, isOperator, path, useResource } from "../api";
import { Form } from "../form";
import { moment } from "../format";
import { Badge, Card, type Column, Confirm, Copy, Dialog, Heading, Loaded, Table } from "../ui";
import { useAccountField } from "./overview";

type Token = {
  id: string;
  kind: "token" | "login";
  name: string;
  account: string | null;
  created: number;
  expires: number | null;
  current: boolean;
};

export function Tokens() {
  const tokens = useResource<Token[]>("tokens");
  const list = (kind: Token["kind"], first: string, empty: string) => (
    <Loaded from={tokens}>
      {(all) => (
        <Table
          rows={all.filter((token) => token.kind === kind).reverse()}
          id={(token) => token.id}
          columns={columns(first)}
          empty={empty}
        />
      )}
    </Loaded>
  );
  return (
    <>
      <Heading title="Tokens">
        <a href="api/v1/openapi.json">OpenAPI document</a>
        <Dialog label="New token" kind="primary">
          {(close) => <NewToken close={close} />}
        </Dialog>
      </Heading>
      <Card title="API tokens">
        {list("token", "Name", "No tokens yet. A token lets a script use the REST API.")}
      </Card>
      <Card title="Logins">{list("login", "From", "Nobody is signed in.")}</Card>
    </>
  );
}

function columns(first: string): Column<Token>[] {
  const owner: Column<Token> = ["Acts as", (token) => token.account ?? <i>the operator</i>];
  const revoke = (token: Token) => (
    <Confirm label="Revoke" action={() => change("DELETE", path`tokens/${token.id}`)}>
      The {token.kind} {token.name} stops working at once.
      {token.current && " It is your own, so this signs you out."}
    </Confirm>
  );
  return [
    [
      first,
      (token) => (
        <>
          {token.name} {token.current && <Badge tone="good">This login</Badge>}
        </>
      ),
    ],
    ...(isOperator() ? [owner] : []),
    ["Id", (token) => <code>{token.id}</code>, "wide"],
    ["Made", (token) => moment(token.created), "wide"],
    ["Expires", (token) => (token.expires ? moment(token.expires) : "Never"), "wide"],
    ["", revoke, "controls"],
  ];
}

function NewToken({ close }: { close(): void }) {
  const [secret, setSecret] = useState<string>();
  const fields = [
    { name: "name", label: "Name", required: true },
    { name: "days", label: "Valid for days", hint: "Empty never expires." },
    ...useAccountField("Without one, the token can do all that you can."),
  ];
  if (!secret) {
    const create = async (given: unknown) =>
      setSecret((await change<{ token: string }>("POST", "tokens", given)).token);
    return <Form fields={fields} submit="Create token" onSubmit={create} onCancel={close} />;
  }
  return (
    <>
      <p>
        It is shown only now. Send it as <code>Authorization: Bearer TOKEN</code>.
      </p>
      <pre>{secret}</pre>
      <div class="buttons">
        <Copy text={secret} what="token" />
        <button class="primary" onClick={close}>
          Done
        </button>
      </div>
    </>
  );
}
