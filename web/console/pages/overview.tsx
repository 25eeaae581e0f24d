import { useState } from "preact/hooks";
import { change, isOperator, line, path, useLive, useResource } from "../api";
import { Charts } from "../charts";
import { type Field, Form } from "../form";
import { count, visible } from "../format";
import type { Account, Activity, AppSummary, Figures, Values } from "../types";
import { Badge, Card, type Column, contains, Dialog, Heading, Loaded, Search, Table } from "../ui";
import { Backends } from "./backends";
import { Health } from "./health";
import { StandingNotice } from "./standing";
import { Usage } from "./usage";

export function Overview() {
  const activity = useLive<Activity>("activity");
  const own = line.session?.account;
  return (
    <>
      <Heading title="Overview" />
      {own && <StandingNotice name={own} />}
      <Charts url="charts" now={activity.data?.totals} error={activity.error} />
      {own ? <Usage account={own} /> : <Health />}
      {!own && <Backends />}
      <Apps activity={activity.data} account={own ?? undefined} />
    </>
  );
}

const IDLE: Figures = { connections: 0, channels: 0, messages: 0 };

export function Apps({ activity, account }: { activity?: Activity; account?: string }) {
  const apps = useResource<AppSummary[]>(account ? path`apps?account=${account}` : "apps", 30_000);
  const [wanted, setWanted] = useState("");
  const figures = (app: AppSummary) => activity && (activity.apps[app.id] ?? IDLE);
  const owner: Column<AppSummary> = [
    "Account",
    (app) => app.account && <a href={path`#/accounts/${app.account}`}>{visible(app.account)}</a>,
    "wide",
  ];
  const columns: Column<AppSummary>[] = [
    [
      "App",
      (app) => (
        <>
          <a href={path`#/apps/${app.id}`}>{visible(app.name ?? app.id)}</a>{" "}
          {!app.enabled && <Badge tone="bad">Disabled</Badge>}
        </>
      ),
    ],
    ["Id", (app) => <code>{app.id}</code>, "wide"],
    ...(account ? [] : [owner]),
    ["Connections", (app) => count(figures(app)?.connections), "number"],
    ["Channels", (app) => count(figures(app)?.channels), "number wide"],
    ["Messages/s", (app) => count(figures(app)?.messages), "number"],
  ];
  const busiestFirst = (a: AppSummary, b: AppSummary) =>
    (figures(b)?.connections ?? 0) - (figures(a)?.connections ?? 0);
  return (
    <Card
      title="Apps"
      actions={
        <>
          <Search label="Find an app" value={wanted} onInput={setWanted} />
          <Dialog label="New app" kind="primary">
            {(close) => <NewApp account={account} close={close} />}
          </Dialog>
        </>
      }
    >
      <Loaded from={apps}>
        {(all) => (
          <Table
            rows={all
              .filter((app) => contains(wanted, app.name, app.id, app.key, app.account))
              .sort(busiestFirst)}
            id={(app) => app.id}
            columns={columns}
            empty={all.length ? "No app matches." : "No apps yet. An app has its own keys and channels."}
          />
        )}
      </Loaded>
    </Card>
  );
}

/** For the operator, a field that picks an account. */
export function useAccountField(hint: string): Field[] {
  const accounts = useResource<Account[]>(isOperator() ? "accounts" : null).data;
  const options = ["", ...(accounts ?? []).map((account) => account.name)];
  return isOperator() ? [{ name: "account", label: "Account", kind: "select", options, hint }] : [];
}

function NewApp({ account, close }: { account?: string; close(): void }) {
  const owner = useAccountField("An app without an account has no plan, and never expires.");
  const create = async (given: Values) => {
    const app = await change<AppSummary>("POST", "apps", { account, ...given });
    location.hash = path`#/apps/${app.id}/keys`;
  };
  const fields = [{ name: "name", label: "Name", required: true }, ...(account ? [] : owner)];
  return <Form fields={fields} submit="Create app" onSubmit={create} onCancel={close} />;
}
