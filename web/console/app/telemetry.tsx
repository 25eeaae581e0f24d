// What an app sends through the intake, what is turned away, and its drop rules and tokens.
import { useState } from "preact/hooks";
import { call, change, isOperator, path, useLive, useResource } from "../api";
import { type Field, Form } from "../form";
import { bytes, count, words } from "../format";
import type { App, Counts, Values } from "../types";
import { Card, Confirm, Copy, Dialog, Loaded, Meter, Notice, ReadOnly, Table } from "../ui";
import type { TabProps } from "./page";

type Metric = { name: string; series: number };
type Report = {
  samples_per_second: number;
  active_series: number;
  max_series: number;
  new_series_today: number;
  max_new_series: number;
  left_out: Counts;
  refusals: Counts;
  refused_bytes: Counts;
  metrics: Metric[];
  labels: { name: string; values: number }[];
  unusable_rules: string[];
};
type Preview = { rule: string; series: number; of: number; metrics: Metric[] };
type Token = { id: string; kind: "write" | "read" };

const LIMITS: Field[] = [
  { name: "intake_rate", label: "Requests from a token" },
  { name: "max_series", label: "Active series", placeholder: "The plan's, or a million" },
  { name: "max_new_series", label: "New series a day", placeholder: "Three times the active" },
  { name: "max_queries", label: "Queries at once" },
  { name: "max_query_range", label: "Range of a query", kind: "time" },
  { name: "query_timeout", label: "Duration of a query", kind: "time" },
  { name: "max_tokens", label: "Tokens of each kind" },
];

export function Telemetry({ app, url }: TabProps) {
  const report = useLive<Report>(`${url}/telemetry`);
  if (report.error?.status === 404) return <Notice>This server takes no telemetry.</Notice>;
  return (
    <>
      <Card title="Intake">
        <Loaded from={report}>
          {(now) => (
            <div class="meters">
              <Meter label="Samples a second" used={now.samples_per_second} />
              <Meter label="Active series" used={now.active_series} limit={now.max_series} />
              <Meter label="New series today" used={now.new_series_today} limit={now.max_new_series} />
            </div>
          )}
        </Loaded>
      </Card>
      {report.data && <Findings {...report.data} />}
      {app.read_only && <ReadOnly noun="app" />}
      <DropRules app={app} url={url} unusable={report.data?.unusable_rules ?? []} />
      <Tokens app={app} url={url} />
      <Card title="Limits">
        {!isOperator() && <Notice>Only the operator can change these.</Notice>}
        <Form
          fields={LIMITS}
          values={app}
          submit="Save"
          done="Saved"
          onSubmit={(edits) => change("PATCH", url, edits)}
          locked={app.read_only || !isOperator()}
        />
      </Card>
    </>
  );
}

function Findings(report: Report) {
  return (
    <>
      <div class="halves">
        <Card title="Refused requests">
          <Table
            rows={Object.entries(report.refusals)}
            empty="Nothing has been refused."
            columns={[
              ["Cause", ([cause]) => <span title={cause}>{words(cause)}</span>],
              ["Times", ([, times]) => count(times), "number"],
              ["Size", ([cause]) => bytes(report.refused_bytes[cause] ?? 0), "number"],
            ]}
          />
        </Card>
        <Card title="Left out">
          <Table
            rows={Object.entries(report.left_out)}
            empty="Nothing has been left out."
            columns={[
              ["Cause", ([cause]) => <span title={cause}>{words(cause)}</span>],
              ["Samples or lines", ([, times]) => count(times), "number"],
            ]}
          />
        </Card>
      </div>
      <div class="halves">
        <Card title="Heaviest metrics">
          <Metrics rows={report.metrics} empty="No series is active." />
        </Card>
        <Card title="Fastest-changing labels">
          <Table
            rows={report.labels}
            empty="No series is new in the last hour."
            columns={[
              ["Label", (row) => <code>{row.name}</code>],
              ["Values in new series", (row) => count(row.values), "number"],
            ]}
          />
        </Card>
      </div>
    </>
  );
}

function Metrics({ rows, empty }: { rows: Metric[]; empty: string }) {
  return (
    <Table
      rows={rows}
      empty={empty}
      columns={[
        ["Metric", (row) => <code>{row.name}</code>],
        ["Series", (row) => count(row.series), "number"],
      ]}
    />
  );
}

function DropRules({ app, url, unusable }: { app: App; url: string; unusable: string[] }) {
  const save = (rules: string[]) => change("PATCH", url, { drop_metrics: rules });
  const remove = (rule: string) => (
    <Confirm label="Remove" action={() => save(app.drop_metrics.filter((each) => each !== rule))}>
      Metrics that match {rule} will be stored again, and will count against the budget.
    </Confirm>
  );
  const apply = (rule: string) => save([...new Set([...app.drop_metrics, rule])]);
  const attempt = (
    <Dialog label="Try a rule">
      {(close) => <NewRule url={url} apply={app.read_only ? undefined : apply} close={close} />}
    </Dialog>
  );
  return (
    <Card title="Drop rules" actions={attempt}>
      {unusable.map((rule) => (
        <Notice tone="bad">RE2 cannot compile {rule}, so it drops nothing.</Notice>
      ))}
      <Table
        rows={app.drop_metrics}
        id={(rule) => rule}
        empty="Every metric is stored."
        columns={[
          ["Metric names", (rule) => <code>{rule}</code>],
          ["", (rule) => !app.read_only && remove(rule), "controls"],
        ]}
      />
    </Card>
  );
}

function NewRule(props: { url: string; apply?(rule: string): Promise<unknown>; close(): void }) {
  const { url, apply, close } = props;
  const [preview, setPreview] = useState<Preview>();
  const hint = "A regular expression for the whole name, or @kubernetes for the control plane's buckets.";
  const look = async ({ rule }: Values) => {
    const found = await call<Preview>("GET", url + path`/telemetry/preview?rule=${rule as string}`);
    setPreview({ ...found, rule: rule as string });
  };
  if (!preview) {
    const fields = [{ name: "rule", label: "Metric names", required: true, hint }];
    return <Form fields={fields} submit="Preview" onSubmit={look} onCancel={close} />;
  }
  return (
    <>
      <p>
        <code>{preview.rule}</code> would drop {count(preview.series)} of {count(preview.of)} active series.
      </p>
      <Metrics rows={preview.metrics} empty="No active metric matches." />
      {apply ? (
        <Form fields={[]} submit="Apply" onSubmit={() => apply(preview.rule).then(close)} onCancel={close} />
      ) : (
        <div class="buttons">
          <button onClick={close}>Close</button>
        </div>
      )}
    </>
  );
}

function Tokens({ app, url }: TabProps) {
  const tokens = useResource<Token[]>(`${url}/tokens`);
  const revoke = (token: Token) => (
    <Confirm label="Revoke" action={() => change("DELETE", url + path`/tokens/${token.id}`)}>
      The {token.kind} token {token.id} stops working at once.
    </Confirm>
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
              ["Id", (token) => <code>{token.id}</code>],
              ["May", (token) => token.kind],
              ["", (token) => !app.read_only && revoke(token), "controls"],
            ]}
          />
        )}
      </Loaded>
    </Card>
  );
}

function NewToken({ url, close }: { url: string; close(): void }) {
  const [secret, setSecret] = useState<string>();
  if (!secret) {
    const fields: Field[] = [{ name: "kind", label: "May", kind: "select", options: ["write", "read"] }];
    const create = async (given: Values) =>
      setSecret((await change<{ token: string }>("POST", `${url}/tokens`, given)).token);
    return (
      <Form fields={fields} values={{ kind: "write" }} submit="Create token" onSubmit={create} onCancel={close} />
    );
  }
  return (
    <>
      <p>It is shown only now. Send it as a bearer token, or as the password of basic auth.</p>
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
