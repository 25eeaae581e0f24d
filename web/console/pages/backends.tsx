// The intake's back ends and the agents that are in trouble, for the operator. Without an intake it shows nothing.
import { useEffect, useState } from "preact/hooks";
import { change, path, useLive } from "../api";
import { type Agent, refusal, state as agentState } from "../app/agents";
import { Form } from "../form";
import { ago, bytes, count, UNKNOWN, words } from "../format";
import type { Values } from "../types";
import { Badge, Card, Dialog, Loaded, Notice, Table } from "../ui";

type Backend = {
  name: string;
  address: string;
  up: boolean | null;
  error: string | null;
  restarts: number;
  started_at: number | null;
  memory: number | null;
  memory_limit: number | null;
  unfiltered_labels: boolean;
};
type Named = Agent & { name: string | null };
type Intake = { backends: Backend[]; apps: { app_id: string; agents?: Named[] }[] };
type Purged = { complete: boolean; backends: { signal: string; outcome: string; reason: string }[] };

export function Backends() {
  const [off, setOff] = useState(false);
  const intake = useLive<Intake>(off ? null : "intake", 5000);
  const saysOff = intake.error?.status === 404;
  useEffect(() => void (saysOff && setOff(true)), [saysOff]);
  if (saysOff || !(intake.data || intake.error)) return null;
  const purge = <Dialog label="Purge a deleted app">{(close) => <Purge close={close} />}</Dialog>;
  return (
    <>
      <Card title="Telemetry back ends" actions={purge}>
        <Loaded from={intake}>
          {({ backends }) => (
            <Table
              rows={backends}
              empty="None is set."
              columns={[
                ["For", (row) => words(row.name)],
                ["Address", (row) => <code>{row.address}</code>, "wide"],
                ["State", state],
                ["Started", (row) => (row.started_at ? ago(row.started_at) : UNKNOWN), "wide"],
                ["Restarts", (row) => count(row.restarts), "number"],
                ["Memory", memory, "number"],
              ]}
            />
          )}
        </Loaded>
      </Card>
      {intake.data && <Troubled {...intake.data} />}
    </>
  );
}

function Troubled({ apps }: Intake) {
  const all = apps.flatMap(({ app_id, agents = [] }) => agents.map((agent) => ({ ...agent, app_id })));
  const rows = all.filter((agent) => agent.state !== "active");
  if (!rows.length) return null;
  return (
    <Card title="Agents that are quiet or storming">
      <Table
        rows={rows}
        empty=""
        columns={[
          ["App", (row) => <a href={path`#/apps/${row.app_id}/telemetry`}>{row.app_id}</a>],
          ["Agent", (row) => row.name ?? row.id],
          ["State", agentState],
          ["Last use", (row) => ago(row.last_used)],
          ["Latest refusal", refusal, "wide"],
        ]}
      />
    </Card>
  );
}

function Purge({ close }: { close(): void }) {
  const [purged, setPurged] = useState<Purged>();
  if (!purged) {
    const hint = "Its metrics, logs and traces are deleted for good. An app that still exists is refused.";
    const purge = async ({ id }: Values) => setPurged(await change("DELETE", path`intake/apps/${id as string}`));
    const fields = [{ name: "id", label: "The app's id", required: true, hint }];
    return <Form fields={fields} submit="Purge" onSubmit={purge} onCancel={close} />;
  }
  return (
    <>
      {!purged.complete && <Notice tone="bad">Some of its data is still stored.</Notice>}
      <Table
        rows={purged.backends}
        empty=""
        columns={[
          ["Data", (row) => words(row.signal)],
          ["Outcome", (row) => words(row.outcome) + (row.reason && `: ${row.reason}`)],
        ]}
      />
      <div class="buttons">
        <button onClick={close}>Close</button>
      </div>
    </>
  );
}

function state({ up, error, unfiltered_labels }: Backend) {
  if (up === null) return UNKNOWN;
  if (!up) return <Badge tone="bad">Down: {error}</Badge>;
  if (unfiltered_labels) return <Badge tone="bad">Remove -search.ignoreExtraFiltersAtLabelsAPI</Badge>;
  return <Badge tone="good">Up</Badge>;
}

const memory = ({ memory, memory_limit: limit }: Backend) =>
  memory === null ? UNKNOWN : bytes(memory) + (limit ? ` of ${bytes(limit)}` : "");
