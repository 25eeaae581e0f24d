// An app's tokens for the intake, what each one's agent has been doing, and how to set an agent up.
import { useState } from "preact/hooks";
import { change, path, useResource } from "../api";
import { type Field, Form } from "../form";
import { ago, count, UNKNOWN, words } from "../format";
import type { App, Values } from "../types";
import { Badge, Card, Confirm, Copy, Dialog, Loaded, Table } from "../ui";

export type Agent = {
  id: string;
  state: "active" | "quiet" | "storming";
  program: string;
  last_used: number;
  last_heartbeat: number | null;
  last_refusal: { time: number; cause: string; message: string } | null;
  requests_per_minute: number;
};
type Token = { id: string; kind: "write" | "read"; name?: string };
type Setup = { url: string; agents: { name: string; text: string }[] };

const NAME: Field = { name: "name", label: "Name", hint: "Whose it is, such as the agent's host." };

export function Tokens({ app, url, agents }: { app: App; url: string; agents?: Agent[] }) {
  const tokens = useResource<Token[]>(`${url}/tokens`);
  const seen = (token: Token) => agents?.find((agent) => agent.id === token.id);
  const controls = (token: Token) => (
    <>
      <Dialog label="Rename">
        {(close) => (
          <Form
            fields={[{ ...NAME, required: true }]}
            values={token}
            submit="Rename"
            onSubmit={({ name = token.name }) =>
              change("PATCH", url + path`/tokens/${token.id}`, { name }).then(close)
            }
            onCancel={close}
          />
        )}
      </Dialog>
      <Confirm label="Revoke" action={() => change("DELETE", url + path`/tokens/${token.id}`)}>
        The {token.kind} token {token.name ?? token.id} stops working at once.
      </Confirm>
    </>
  );
  const create = <Dialog label="New token">{(close) => <NewToken url={url} close={close} />}</Dialog>;
  return (
    <Card title="Tokens" actions={!app.read_only && create}>
      <Loaded from={tokens}>
        {(rows) => (
          <Table
            rows={rows}
            id={(token) => token.id}
            empty="No tokens yet. Agents need one to write, and Grafana one to read."
            columns={[
              ["Name", (token) => <span title={seen(token)?.program}>{token.name ?? token.id}</span>],
              ["Id", (token) => <code>{token.id}</code>, "wide"],
              ["May", (token) => token.kind, "wide"],
              ["State", (token) => (agents ? state(seen(token)) : UNKNOWN)],
              ["Last use", (token) => when(seen(token)?.last_used), "day"],
              ["Heartbeat", (token) => when(seen(token)?.last_heartbeat), "day wide"],
              ["Requests/min", (token) => count(Math.round(seen(token)?.requests_per_minute ?? 0)), "number wide"],
              ["Latest refusal", (token) => refusal(seen(token))],
              ["", (token) => !app.read_only && controls(token), "controls"],
            ]}
          />
        )}
      </Loaded>
    </Card>
  );
}

const when = (time?: number | null) => (time ? ago(time) : UNKNOWN);

export function state(agent?: Agent) {
  if (!agent) return "Never used";
  return <Badge tone={agent.state === "active" ? "good" : "bad"}>{words(agent.state)}</Badge>;
}

export function refusal(agent?: Agent) {
  const last = agent?.last_refusal;
  if (!last) return UNKNOWN;
  return (
    <>
      {words(last.cause)}, {ago(last.time)}
      <span class="wide">: {last.message}</span>
    </>
  );
}

function NewToken({ url, close }: { url: string; close(): void }) {
  const [made, setMade] = useState<Token & { token: string }>();
  if (!made) {
    const fields: Field[] = [NAME, { name: "kind", label: "May", kind: "select", options: ["write", "read"] }];
    const create = async (given: Values) => setMade(await change("POST", `${url}/tokens`, given));
    return (
      <Form fields={fields} values={{ kind: "write" }} submit="Create token" onSubmit={create} onCancel={close} />
    );
  }
  return (
    <>
      <p>It is shown only now. Send it as a bearer token, or as the password of basic auth.</p>
      <pre>{made.token}</pre>
      {made.kind === "write" && <AgentSettings url={url} token={made.token} />}
      <div class="buttons">
        <Copy text={made.token} what="token" />
        <button class="primary" onClick={close}>
          Done
        </button>
      </div>
    </>
  );
}

export function AgentSettings({ url, token = "TOKEN" }: { url: string; token?: string }) {
  const setup = useResource<Setup>(`${url}/telemetry/agents`);
  const [chosen, choose] = useState(0);
  return (
    <Loaded from={setup}>
      {({ agents, url: intake }) => {
        const text = agents[chosen]!.text.replace(/(?<![A-Z_])TOKEN\b/g, token);
        return (
          <>
            <p>
              Agents write to <code>{intake}</code>, and Grafana reads there.
            </p>
            <div class="buttons">
              <select aria-label="Agent" value={chosen} onChange={(event) => choose(+event.currentTarget.value)}>
                {agents.map(({ name }, place) => (
                  <option value={place}>{name}</option>
                ))}
              </select>
              <Copy text={text} what="agent's settings" />
            </div>
            <pre>{text}</pre>
          </>
        );
      }}
    </Loaded>
  );
}
