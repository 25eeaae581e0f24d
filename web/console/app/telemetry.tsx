// What an app sends through the intake, what is turned away, and what it drops.
import { useState } from "preact/hooks";
import { call, isOperator, path, useLive } from "../api";
import { Edit, save } from "../edit";
import { type Field, Form } from "../form";
import { ago, bytes, count, words } from "../format";
import type { App, Counts, Values } from "../types";
import { Card, Confirm, Dialog, Loaded, Meter, Notice, ReadOnly, Table } from "../ui";
import { type Agent, AgentSettings, Tokens } from "./agents";
import type { TabProps } from "./page";

type Metric = { name: string; series: number };
type Use = { used: number; limit: number | null };
type Uses = Record<"samples" | "log_bytes" | "trace_bytes" | "new_streams", Use>;
type Changing = { name: string; values: number };
type Report = {
  samples_per_second: number;
  active_series: number;
  max_series: number;
  new_series_today: number;
  max_new_series: number;
  active_streams: number;
  max_streams: number;
  new_streams_today: number;
  max_new_streams: number;
  today: Uses;
  account: (Uses & { active_streams: Use }) | null;
  agents: Agent[];
  examples: Record<string, { time: number; name: string }>;
  left_out: Counts;
  refusals: Counts;
  refused_bytes: Counts;
  metrics: Metric[];
  labels: Changing[];
  stream_fields: Changing[];
  unusable_rules: string[];
};
type Preview = { rule: string; series: number; of: number; metrics: Metric[] };

const LIMITS: Field[] = [
  { name: "intake_rate", label: "Requests from a token" },
  { name: "max_series", label: "Active series", placeholder: "The plan's, or a million" },
  { name: "max_new_series", label: "New series a day", placeholder: "Three times the active" },
  { name: "samples_per_day", label: "Samples a day", placeholder: "The plan's, or no limit" },
  { name: "log_bytes_per_day", label: "Logs a day", kind: "size", placeholder: "The plan's, or no limit" },
  { name: "trace_bytes_per_day", label: "Traces a day", kind: "size", placeholder: "The plan's, or no limit" },
  { name: "max_streams", label: "Active log streams", placeholder: "The plan's, or 100,000" },
  { name: "max_new_streams", label: "New log streams a day", placeholder: "Three times the active" },
  { name: "max_queries", label: "Queries at once" },
  { name: "max_query_range", label: "Range of a query", kind: "time" },
  { name: "query_timeout", label: "Duration of a query", kind: "time" },
  { name: "max_tokens", label: "Tokens of each kind" },
  { name: "quiet_after", label: "An agent is quiet after", kind: "time" },
];
const ATTRIBUTES: Field[] = [
  {
    name: "drop_attributes",
    label: "Attributes to drop",
    kind: "list",
    hint: "Of OTLP metrics, such as process.*. Series that differ only in these become one.",
  },
];

export function Telemetry({ app, url }: TabProps) {
  const report = useLive<Report>(`${url}/telemetry`);
  if (report.error?.status === 404) return <Notice>This server takes no telemetry.</Notice>;
  const account = report.data?.account;
  return (
    <>
      <Card title="Intake">
        <Loaded from={report}>
          {(now) => (
            <div class="meters">
              <Meter label="Samples a second" used={now.samples_per_second} />
              <Meter label="Active series" used={now.active_series} limit={now.max_series} />
              <Meter label="New series today" used={now.new_series_today} limit={now.max_new_series} />
              <Meter label="Active log streams" used={now.active_streams} limit={now.max_streams} />
              <Meter label="New log streams today" used={now.new_streams_today} limit={now.max_new_streams} />
              <Today {...now.today} />
            </div>
          )}
        </Loaded>
      </Card>
      {account && Object.values(account).some((use) => use.limit !== null) && (
        <Card title="Shared by the account's apps">
          <div class="meters">
            <Meter label="Active log streams" {...account.active_streams} />
            <Meter label="New log streams today" {...account.new_streams} />
            <Today {...account} />
          </div>
        </Card>
      )}
      {app.read_only && <ReadOnly noun="app" />}
      <Tokens app={app} url={url} agents={report.data?.agents} />
      {report.data && <Findings {...report.data} />}
      <Card title="Set up an agent">
        <AgentSettings url={url} />
      </Card>
      <DropRules app={app} url={url} unusable={report.data?.unusable_rules ?? []} />
      <Card title="Attributes">
        <Edit url={url} values={app} fields={ATTRIBUTES} locked={app.read_only} />
      </Card>
      <Card title="Limits">
        {!isOperator() && <Notice>Only the operator can change these.</Notice>}
        <Edit url={url} values={app} fields={LIMITS} locked={app.read_only || !isOperator()} />
      </Card>
    </>
  );
}

function Today({ samples, log_bytes, trace_bytes }: Uses) {
  return (
    <>
      <Meter label="Samples today" {...samples} />
      <Meter label="Logs today" {...log_bytes} format={bytes} />
      <Meter label="Traces today" {...trace_bytes} format={bytes} />
    </>
  );
}

function Findings(report: Report) {
  const example = (cause: string) => {
    const latest = report.examples[cause];
    return latest && <code title={ago(latest.time)}>{latest.name}</code>;
  };
  return (
    <>
      <Card title="Left out">
        <Table
          rows={Object.entries(report.left_out)}
          empty="Nothing has been left out."
          columns={[
            ["Cause", ([cause]) => <span title={cause}>{words(cause)}</span>],
            ["Series or lines", ([, times]) => count(times), "number"],
            ["Latest example", ([cause]) => example(cause)],
          ]}
        />
      </Card>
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
        <Card title="Heaviest metrics">
          <Metrics rows={report.metrics} empty="No series is active." />
        </Card>
      </div>
      <div class="halves">
        <Card title="Fastest-changing labels">
          <Fastest rows={report.labels} noun="Label" of="series" />
        </Card>
        <Card title="Fastest-changing stream fields">
          <Fastest rows={report.stream_fields} noun="Field" of="streams" />
        </Card>
      </div>
    </>
  );
}

function Fastest({ rows, noun, of }: { rows: Changing[]; noun: string; of: string }) {
  return (
    <Table
      rows={rows}
      empty={`No ${of} are new in the last hour.`}
      columns={[
        [noun, (row) => <code>{row.name}</code>],
        [`Values in new ${of}`, (row) => count(row.values), "number"],
      ]}
    />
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
  const use = (rules: string[]) => save(url, app, { drop_metrics: rules });
  const remove = (rule: string) => (
    <Confirm label="Remove" action={() => use(app.drop_metrics.filter((each) => each !== rule))}>
      Metrics that match {rule} will be stored again, and will count against the budget.
    </Confirm>
  );
  const apply = (rule: string) => use([...new Set([...app.drop_metrics, rule])]);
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
