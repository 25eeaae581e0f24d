import { useState } from "preact/hooks";
import { call, change, isOperator, line, path, useLive, useResource } from "../api";
import { Charts } from "../charts";
import { type Field, Form } from "../form";
import { count, sentence } from "../format";
import type { Account, Activity, AppSummary, Plan, Values } from "../types";
import { Badge, Card, Confirm, contains, Dialog, Heading, Loaded, ReadOnly, Search, Table } from "../ui";
import { Apps } from "./overview";
import { StandingNotice, Usage, UsageByDay } from "./usage";

const TONES = { active: "good", grace: "warn", expired: "bad", suspended: "bad" } as const;
const State = ({ of }: { of: Account }) => <Badge tone={TONES[of.state]}>{sentence(of.state)}</Badge>;

const PASSWORD: Field = {
  name: "password",
  label: "Password",
  kind: "password",
  autocomplete: "new-password",
};
const SHORTEST_PASSWORD = 8;

function useTerms(): Field[] {
  const plans = useResource<Plan[]>("plans").data ?? [];
  return [
    { name: "plan", label: "Plan", kind: "select", options: ["", ...plans.map((plan) => plan.name)] },
    {
      name: "expires",
      label: "Paid until",
      kind: "date",
      hint: "The last day, in UTC. Empty never expires.",
    },
  ];
}

export function Accounts() {
  const accounts = useResource<Account[]>("accounts");
  const apps = useResource<AppSummary[]>("apps", 30_000).data;
  const activity = useLive<Activity>("activity", 5000).data;
  const [wanted, setWanted] = useState("");
  const appsOf = (account: Account) => apps?.filter((app) => app.account === account.name);
  const connectionsOf = (account: Account) =>
    activity && appsOf(account)?.reduce((sum, app) => sum + (activity.apps[app.id]?.connections ?? 0), 0);
  return (
    <>
      <Heading title="Accounts">
        <a href="api/v1/usage.csv" download>
          Download all usage
        </a>
        <Dialog label="New account" kind="primary">
          {(close) => <NewAccount close={close} />}
        </Dialog>
      </Heading>
      <Card
        title="All accounts"
        actions={<Search label="Find an account" value={wanted} onInput={setWanted} />}
      >
        <Loaded from={accounts}>
          {(all) => (
            <Table
              rows={all.filter((account) => contains(wanted, account.name, account.plan, account.state))}
              id={(account) => account.name}
              empty={
                all.length
                  ? "No account matches."
                  : "No accounts yet. An account owns apps, and can sign in here."
              }
              columns={[
                ["Account", (account) => <a href={path`#/accounts/${account.name}`}>{account.name}</a>],
                ["State", (account) => <State of={account} />],
                ["Plan", (account) => account.plan, "wide"],
                ["Paid until", (account) => account.expires, "wide"],
                ["Apps", (account) => count(appsOf(account)?.length), "number wide"],
                ["Connections", (account) => count(connectionsOf(account)), "number"],
              ]}
            />
          )}
        </Loaded>
      </Card>
    </>
  );
}

function NewAccount({ close }: { close(): void }) {
  const fields = [
    { name: "name", label: "Name", required: true },
    ...useTerms(),
    { ...PASSWORD, hint: "With one, the tenant can sign in here." },
  ];
  const create = async ({ password, ...given }: Values) => {
    // Checked here too, because by the second request the account exists.
    if (password && String(password).length < SHORTEST_PASSWORD)
      throw new Error(`a password needs at least ${SHORTEST_PASSWORD} characters`);
    const { name } = await call<Account>("POST", "accounts", given);
    if (password) await call("PUT", path`accounts/${name}/password`, { password });
    location.hash = path`#/accounts/${name}`;
  };
  return <Form fields={fields} submit="Create account" onSubmit={create} onCancel={close} />;
}

export function AccountPage({ name }: { name: string }) {
  const url = path`accounts/${name}`;
  const found = useResource<Account>(url);
  const activity = useLive<Activity>(isOperator() ? path`activity?account=${name}` : null);
  return (
    <Loaded from={found}>
      {(account) => (
        <>
          <Heading
            title={name}
            note={
              <>
                <State of={account} /> {account.expires && <small>Paid until {account.expires}</small>}
              </>
            }
          >
            <SetPassword url={url} />
            {isOperator() && !account.read_only && <Renew url={url} />}
          </Heading>
          <StandingNotice name={name} />
          {isOperator() && (
            <Charts url={path`charts?account=${name}`} now={activity.data?.totals} error={activity.error} />
          )}
          <Usage account={name} />
          {isOperator() && <Apps account={name} activity={activity.data} />}
          <UsageByDay account={name} />
          {isOperator() && <Terms url={url} account={account} />}
        </>
      )}
    </Loaded>
  );
}

function SetPassword({ url }: { url: string }) {
  const current: Field = {
    ...PASSWORD,
    name: "current",
    label: "Current password",
    autocomplete: "current-password",
    required: true,
  };
  const next = {
    ...PASSWORD,
    label: "New password",
    required: true,
    hint: "This ends the account's logins and tokens.",
  };
  const save = (given: Values) => call("PUT", `${url}/password`, given);
  return (
    <Dialog label="Set password">
      {(close) => (
        <Form
          fields={isOperator() ? [next] : [current, next]}
          submit="Save"
          onSubmit={(given) => save(given).then(isOperator() ? close : line.onSignedOut)}
          onCancel={close}
        />
      )}
    </Dialog>
  );
}

function Renew({ url }: { url: string }) {
  const hint = "Counted from the present expiry, or from today if that has passed.";
  return (
    <Dialog label="Renew">
      {(close) => (
        <Form
          fields={[{ name: "days", label: "Days", required: true, hint }]}
          values={{ days: 30 }}
          submit="Renew"
          onSubmit={(given) => change("POST", `${url}/renew`, { days: 30, ...given }).then(close)}
          onCancel={close}
        />
      )}
    </Dialog>
  );
}

function Terms({ url, account }: { url: string; account: Account }) {
  const fields: Field[] = [
    ...useTerms(),
    { name: "grace", label: "Grace period", kind: "time", hint: "How long apps work after the expiry." },
    {
      name: "suspended",
      label: "Suspended",
      kind: "flag",
      hint: "Closes its sockets and refuses its requests.",
    },
  ];
  const remove = () => call("DELETE", `${url}?with_apps=true`).then(() => (location.hash = "#/accounts"));
  return (
    <Card
      title="Terms"
      actions={
        !account.read_only && (
          <Confirm label="Delete account" action={remove}>
            This deletes {account.name} and all of its apps, and closes their sockets. It cannot be undone.
          </Confirm>
        )
      }
    >
      {account.read_only && <ReadOnly noun="account" />}
      <Form
        fields={fields}
        values={account}
        locked={account.read_only}
        submit="Save"
        done="Saved"
        onSubmit={(edits) => change("PATCH", url, edits)}
      />
    </Card>
  );
}
