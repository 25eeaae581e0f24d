import { useState } from "preact/hooks";
import { call, change, isOperator, line, path, useLive, useResource } from "../api";
import { Charts } from "../charts";
import { Edit } from "../edit";
import { type Field, Form } from "../form";
import { count, sentence, utcDay, visible } from "../format";
import type { Account, Activity, Plan, Values } from "../types";
import {
  Badge,
  Card,
  Confirm,
  contains,
  Copy,
  Dialog,
  Heading,
  Loaded,
  Notice,
  ReadOnly,
  Search,
  Table,
} from "../ui";
import { Apps } from "./overview";
import { StandingNotice } from "./standing";
import { OperatorWebhooks } from "./told";
import { Usage, UsageByDay } from "./usage";

const TONES = { active: "good", grace: "warn", expired: "bad", suspended: "bad" } as const;
const State = ({ of }: { of: Account }) => <Badge tone={TONES[of.state]}>{sentence(of.state)}</Badge>;

const PASSWORD: Field = {
  name: "password",
  label: "Password",
  kind: "password",
  autocomplete: "new-password",
};
const CONTACT: Field = { name: "contact", label: "Contact", hint: "Such as an email address." };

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
  const accounts = useResource<Account[]>("accounts", 5000);
  const [wanted, setWanted] = useState("");
  const matches = ({ name, plan, state, contact, metadata }: Account) =>
    contains(wanted, name, plan, state, contact, ...Object.values(metadata));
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
              rows={all.filter(matches)}
              id={(account) => account.name}
              empty={
                all.length
                  ? "No account matches."
                  : "No accounts yet. An account owns apps, and can sign in here."
              }
              columns={[
                [
                  "Account",
                  (account) => <a href={path`#/accounts/${account.name}`}>{visible(account.name)}</a>,
                ],
                ["State", (account) => <State of={account} />],
                ["Plan", (account) => account.plan, "wide"],
                ["Paid until", (account) => account.expires, "wide"],
                ["Apps", (account) => count(account.usage?.apps), "number wide"],
                [
                  "Connections",
                  (account) => against(account, "max_connections", account.usage?.connections),
                  "number wide",
                ],
                [
                  "Messages today",
                  (account) => against(account, "messages_per_day", account.usage?.today.messages),
                  "number",
                ],
              ]}
            />
          )}
        </Loaded>
      </Card>
      <OperatorWebhooks />
    </>
  );
}

function against(account: Account, name: string, used?: number | null) {
  const limit = account.usage?.quotas.find((quota) => quota.name === name && !quota.app)?.limit;
  if (limit === undefined) return count(used);
  const tone = used && used >= 0.8 * limit ? (used < limit ? "warn" : "bad") : "";
  return (
    <>
      <span class={`used ${tone}`}>{count(used)}</span> <small class="limit">of {count(limit)}</small>
    </>
  );
}

function NewAccount({ close }: { close(): void }) {
  const fields = [
    { name: "name", label: "Name", required: true },
    CONTACT,
    ...useTerms(),
    { ...PASSWORD, hint: "Or leave it empty, and send the tenant a link." },
  ];
  const create = async (given: Values) => {
    const { name } = await call<Account>("POST", "accounts", given);
    location.hash = path`#/accounts/${name}`;
  };
  const outcome = ({ expires }: Values) =>
    typeof expires === "string" &&
    expires >= "1000" &&
    expires < utcDay() && (
      <Notice tone="warn">{expires} has passed, so the account starts out unpaid.</Notice>
    );
  return (
    <Form fields={fields} submit="Create account" outcome={outcome} onSubmit={create} onCancel={close} />
  );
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
            title={visible(name)}
            note={
              <>
                <State of={account} /> {account.expires && <small>Paid until {account.expires}</small>}
              </>
            }
          >
            {isOperator() && <Invite url={url} />}
            <SetPassword url={url} />
            {isOperator() && !account.read_only && <Renew url={url} account={account} />}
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

function Invite({ url }: { url: string }) {
  return (
    <Dialog label="Invite" title="Invite, or reset the password">
      {(close) => <Invitation url={url} close={close} />}
    </Dialog>
  );
}

function Invitation({ url, close }: { url: string; close(): void }) {
  const [link, setLink] = useState<string>();
  const create = async () => {
    const made = new URL((await call<{ url: string }>("POST", `${url}/invitation`)).url);
    // Behind a proxy, the server knows its public address only from the setting console_url.
    setLink(line.session?.console_url ? made.href : new URL(made.hash, location.href).href);
  };
  return (
    <>
      <p>
        With the link, the tenant chooses a password. It works once, within 7 days, and replaces an earlier
        link.
      </p>
      {link ? (
        <>
          <pre class="link">{link}</pre>
          <div class="buttons">
            <Copy text={link} what="link" />
            <button class="primary" onClick={close}>
              Done
            </button>
          </div>
        </>
      ) : (
        <Form fields={[]} submit="Create link" onSubmit={create} onCancel={close} />
      )}
    </>
  );
}

function Renew({ url, account: { expires } }: { url: string; account: Account }) {
  const hint = "Counted from the present expiry, or from today if that has passed.";
  const outcome = (values: Values) => {
    const days = parseInt(`${values.days}`.match(/^\s*\d{1,5}\s*(days?)?\s*$/)?.[0] ?? "");
    const start = Date.parse(expires && expires > utcDay() ? expires : utcDay());
    const until = days > 0 && new Date(start + days * 86_400_000).toISOString().split("T")[0];
    return (
      <Notice tone={expires ? "plain" : "warn"}>
        {expires
          ? `It is paid until ${expires}.`
          : "This account never expires, and a renewal gives it an expiry."}{" "}
        {until && `It will be paid until ${until}.`}
      </Notice>
    );
  };
  return (
    <Dialog label="Renew">
      {(close) => (
        <Form
          fields={[{ name: "days", label: "Days", required: true, hint }]}
          values={{ days: "30" }}
          submit="Renew"
          outcome={outcome}
          onSubmit={(given, checks) =>
            change("POST", `${url}/renew`, { days: "30", ...given }, checks).then(close)
          }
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
    CONTACT,
    {
      name: "metadata",
      label: "Metadata",
      kind: "pairs",
      hint: "KEY = VALUE on each line. Tenants do not see it.",
    },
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
      <Edit url={url} values={account} fields={fields} locked={account.read_only} />
    </Card>
  );
}
