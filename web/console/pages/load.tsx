// Who uses the workers' time and memory, and who is made to wait. For the operator.
import { useState } from "preact/hooks";
import { path, useLive } from "../api";
import { bytes, count, UNKNOWN, words } from "../format";
import type { Counts } from "../types";
import { Badge, Bar, Card, Choice, type Column, Heading, Loaded, Meter, Notice, Table } from "../ui";

type Share = {
  owner: string;
  name: string;
  recent: { busy: number; waiting: number } | null;
  shedding: string;
  descriptors: number;
  memory: Counts;
};
type Budget = { used: number; limit: number };
type Worker = { name: string; memory_budget: number; budgets: Record<string, Budget>; shares: Share[] };
type Silent = { name: string; error?: string };

const ALL = "All workers";
const LEVELS = ["nothing", "connects", "reads", "client_events", "publishes"];
const PARTS: Record<string, string> = {
  tables: "Connections and channels",
  outboxes: "Outboxes",
  requests: "Unfinished requests",
  messages: "Unfinished messages",
  cache: "Cached events",
  keys: "Idempotency keys",
  rates: "Rate windows",
  history_queue: "History being written",
  history_tail: "Recent history",
  history_index: "History's index",
  webhooks: "Webhooks",
  redis: "Queues for Redis",
};
const TENANT = /^(account|app):(.*)$/s;
const CACHES = ["cache", "history_tail"];

const partName = (part: string) => PARTS[part] ?? words(part);
const sum = (values: number[]) => values.reduce((total, value) => total + value, 0);
const held = (share: Share) => sum(Object.values(share.memory));
const hasShares = (worker: Worker | Silent): worker is Worker => "shares" in worker;

export function Load() {
  const health = useLive<{ workers: (Worker | Silent)[] }>("health");
  const [picked, setPicked] = useState(ALL);
  const names = health.data?.workers.map((worker) => worker.name) ?? [];
  const shown = names.includes(picked) ? picked : ALL;
  return (
    <>
      <Heading title="Load">
        {names.length > 1 && (
          <Choice label="Worker" options={[ALL, ...names]} value={shown} onPick={setPicked} />
        )}
      </Heading>
      <Loaded from={health}>
        {({ workers }) => <Figures workers={workers.filter(({ name }) => shown === ALL || shown === name)} />}
      </Loaded>
    </>
  );
}

function Figures({ workers }: { workers: (Worker | Silent)[] }) {
  const counted = workers.filter(hasShares);
  const leftOut = (worker: Silent) => (
    <Notice tone="warn">
      Not counted: {worker.error ?? `${worker.name} runs a release without these figures`}.
    </Notice>
  );
  return (
    <>
      {workers.map((worker) => !hasShares(worker) && leftOut(worker))}
      {counted.length > 0 && <Budgets workers={counted} />}
      {counted.length > 0 && <Tenants workers={counted} />}
    </>
  );
}

function Budgets({ workers }: { workers: Worker[] }) {
  // A sum would hide one full worker among empty ones.
  const fullest = new Map<string, Budget>();
  for (const [part, budget] of workers.flatMap((worker) => Object.entries(worker.budgets))) {
    const other = fullest.get(part);
    if (!other || budget.used / budget.limit > other.used / other.limit) fullest.set(part, budget);
  }
  const note =
    workers.length > 1
      ? "each part on the worker where it is fullest"
      : `${bytes(workers[0].memory_budget)} in all`;
  return (
    <Card title="Memory budget" actions={<small>{note}</small>}>
      <div class="meters">
        {[...fullest].map(([part, budget]) => (
          <Meter label={partName(part)} {...budget} format={bytes} calm={CACHES.includes(part)} />
        ))}
      </div>
    </Card>
  );
}

function Tenants({ workers }: { workers: Worker[] }) {
  const owners = new Map<string, Share>();
  for (const share of workers.flatMap((worker) => worker.shares)) {
    const other = owners.get(share.owner);
    owners.set(share.owner, other ? add(other, share) : share);
  }
  // To the digit that is shown, so that idle rows keep their places.
  const busy = (share: Share) => Math.round((share.recent?.busy ?? 0) * 1000) / 10;
  const level = (share: Share) => LEVELS.indexOf(share.shedding);
  const rows = [...owners.values()].sort(
    (a, b) => level(b) - level(a) || busy(b) - busy(a) || held(b) - held(a),
  );
  const columns: Column<Share>[] = [
    ["Tenant", (share) => <Owner {...share} />],
    [
      "Core",
      (share) => (
        <>
          {share.recent ? `${count(busy(share))}%` : UNKNOWN}
          <Bar share={busy(share) / 100 / workers.length} tone="good" />
        </>
      ),
      "number",
    ],
    ["Waited", ({ recent }) => (recent ? `${count(recent.waiting * 1000)} ms/s` : UNKNOWN), "number"],
    ["Sockets", (share) => (TENANT.test(share.name) ? count(share.descriptors) : UNKNOWN), "number wide"],
    ["Memory", (share) => bytes(held(share)), "number"],
    ["Held in", (share) => <small>{describe(share.memory)}</small>, "wide"],
  ];
  return (
    <Card title="Tenants" actions={<small>the last 5 to 10 seconds</small>}>
      <Table rows={rows} id={(share) => share.owner} columns={columns} empty="No tenant has been served." />
      <small>
        Core is the part of one core that a tenant's work took. Waited is how much of each second that work
        stood ready while others had their turns. Each worker lists its heaviest tenants, and all it sheds.
      </small>
    </Card>
  );
}

function Owner({ name, shedding }: Share) {
  const [, kind, id] = TENANT.exec(name) ?? [];
  const other = name === "worker" ? "The worker's upkeep" : "Unidentified clients";
  return (
    <>
      {kind ? <a href={path`#/${kind}s/${id}`}>{kind === "app" ? `App ${id}` : id}</a> : other}{" "}
      {shedding !== "nothing" && <Badge tone="warn">Shedding {shedding.replace("_", " ")}</Badge>}
    </>
  );
}

const describe = (memory: Counts) =>
  Object.entries(memory)
    .sort(([, a], [, b]) => b - a)
    .map(([part, size]) => `${partName(part)} ${bytes(size)}`)
    .join(" · ");

function add(a: Share, b: Share): Share {
  const memory = { ...a.memory };
  for (const [part, size] of Object.entries(b.memory)) memory[part] = (memory[part] ?? 0) + size;
  return {
    ...a,
    recent: a.recent &&
      b.recent && { busy: a.recent.busy + b.recent.busy, waiting: a.recent.waiting + b.recent.waiting },
    shedding: LEVELS.indexOf(a.shedding) > LEVELS.indexOf(b.shedding) ? a.shedding : b.shedding,
    descriptors: a.descriptors + b.descriptors,
    memory,
  };
}
