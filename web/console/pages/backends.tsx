// The intake's back ends, for the operator. Without an intake it shows nothing.
import { useEffect, useState } from "preact/hooks";
import { useLive } from "../api";
import { ago, bytes, count, UNKNOWN, words } from "../format";
import { Badge, Card, Loaded, Table } from "../ui";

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

export function Backends() {
  const [off, setOff] = useState(false);
  const intake = useLive<{ backends: Backend[] }>(off ? null : "intake", 5000);
  const saysOff = intake.error?.status === 404;
  useEffect(() => void (saysOff && setOff(true)), [saysOff]);
  if (saysOff || !(intake.data || intake.error)) return null;
  return (
    <Card title="Telemetry back ends">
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
