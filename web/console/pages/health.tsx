// The machine's health, for the operator.
import { useLive } from "../api";
import { ago, bytes, count, percent, sentence, UNKNOWN } from "../format";
import { Badge, Card, Loaded, Notice, type Tone } from "../ui";

type Worker = {
  name: string;
  version: string;
  send_path: string;
  shedding: string;
  loop_lag: number;
  outbox: { p99: number; bytes: number };
};
type Upgrade = { time: number; connections?: number; pause_ms?: number; error?: string };
type Report = {
  memory: { free: number; total: number; source: string } | null;
  workers: (Worker | { name: string; error: string })[];
  keeper: { error?: string; restarts?: number; last_upgrade?: Upgrade | null; holder?: Holder | null };
  certificate_warnings: string[];
  console: { store_error: string | null };
};

function Vital({
  label,
  value,
  note,
  tone,
}: {
  label: string;
  value: string;
  note?: string;
  tone?: Tone | false;
}) {
  return (
    <div class={`vital ${tone || ""}`}>
      <dt>{label}</dt>
      <dd>
        <b>{value}</b>
        <small>{note}</small>
      </dd>
    </div>
  );
}

export function Health() {
  const health = useLive<Report>("health");
  const workers = health.data?.workers.map((worker) =>
    "error" in worker ? (
      <Badge tone="bad">{worker.name} does not answer</Badge>
    ) : worker.shedding === "nothing" ? (
      <Badge tone="good">{`${worker.name} · ${worker.version} · ${worker.send_path}`}</Badge>
    ) : (
      <Badge tone="warn">{`${worker.name} is overloaded, and sheds ${worker.shedding.replace("_", " ")}`}</Badge>
    ),
  );
  return (
    <Card title="Health" actions={workers}>
      <Loaded from={health}>{(report) => <Vitals {...report} />}</Loaded>
    </Card>
  );
}

function Vitals({ memory, workers, keeper, console, certificate_warnings }: Report) {
  const answered = workers.filter((worker): worker is Worker => !("error" in worker));
  const whole = answered.length === workers.length;
  const lag = Math.max(...answered.map((worker) => worker.loop_lag));
  const fill = Math.max(...answered.map((worker) => worker.outbox.p99));
  const queued = answered.reduce((sum, worker) => sum + worker.outbox.bytes, 0);
  return (
    <>
      {console.store_error && <Notice tone="bad">Known apps go on working, but {console.store_error}</Notice>}
      {certificate_warnings.map((warning) => (
        <Notice tone="warn">{warning}</Notice>
      ))}
      <dl class="vitals">
        <Vital
          label="Memory headroom"
          value={memory ? bytes(memory.free) : UNKNOWN}
          note={
            memory ? `of ${bytes(memory.total)} ${memory.source === "host" ? "on the host" : "allowed"}` : ""
          }
          tone={!!memory && memory.free < memory.total / 10 && "bad"}
        />
        <Vital
          label="Loop lag"
          value={whole ? `${count(lag * 1000)} ms` : UNKNOWN}
          note="worst of the last 10 s"
          tone={lag > 0.1 && "warn"}
        />
        <Vital
          label="Outbox p99"
          value={whole ? percent(fill) : UNKNOWN}
          note={whole ? `${bytes(queued)} waiting` : ""}
          tone={fill > 0.7 && "warn"}
        />
        <Vital
          label="Restarts"
          value={count(keeper.restarts)}
          note={keeper.error ?? "after a crash or a hang"}
          tone={!!keeper.restarts && "warn"}
        />
        <Vital label="Holder" {...(keeper.error ? { value: UNKNOWN } : describeHolder(keeper.holder))} />
        <Vital
          label="Last upgrade"
          {...(keeper.error ? { value: UNKNOWN } : describe(keeper.last_upgrade))}
        />
      </dl>
    </>
  );
}

function describe(upgrade?: Upgrade | null): { value: string; note: string; tone?: Tone } {
  if (!upgrade) return { value: "None", note: "since the start" };
  if (upgrade.error) return { value: "Failed", note: upgrade.error, tone: "warn" };
  const kept = `${count(upgrade.connections)} kept, ${count(upgrade.pause_ms)} ms pause`;
  return { value: sentence(ago(upgrade.time)), note: kept };
}

interface Holder {
  hold_time?: number;
  error?: string;
}

function describeHolder(holder?: Holder | null) {
  if (!holder) return { value: "None", note: "a restart closes every connection" };
  if (holder.error) return { value: "Failing", note: holder.error, tone: "warn" as const };
  return { value: "Running", note: `a restart keeps connections for ${holder.hold_time} s` };
}
