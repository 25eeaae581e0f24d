// The operator's webhooks: what was sent about which account, and how that went.
import { change, path, useAction, useResource } from "../api";
import { count, moment, sentence } from "../format";
import type { Counts, Quota } from "../types";
import { Badge, Card, Failure, Table } from "../ui";

type Delivery = {
  id: string;
  created: number;
  event: { name: string; account: { name: string } | null; quota: Quota | null };
  status: "pending" | "delivered" | "failed";
  attempts: number;
  answer: string | null;
};

const TONES = { pending: "warn", delivered: "good", failed: "bad" } as const;

export function OperatorWebhooks() {
  const { data } = useResource<{ enabled: boolean; undelivered: Counts; deliveries: Delivery[] }>(
    "operator-webhooks?limit=200",
    5000,
  );
  const { busy, error, run } = useAction();
  if (!data?.enabled) return null;
  const retry = ({ id, status }: Delivery) =>
    status !== "delivered" && (
      <button disabled={busy} onClick={() => run(() => change("POST", path`operator-webhooks/${id}/retry`))}>
        Retry
      </button>
    );
  const about = ({ event: { name, account, quota } }: Delivery) => (
    <>
      <code>{name}</code> {account?.name}{" "}
      <small>{quota && [quota.name, quota.app].filter(Boolean).join(" of app ")}</small>
    </>
  );
  const undelivered = Object.entries(data.undelivered).map(([status, times]) => (
    <Badge tone={TONES[status as Delivery["status"]]}>{`${count(times)} ${status}`}</Badge>
  ));
  return (
    <Card title="Webhooks to the operator" actions={undelivered}>
      <Failure error={error} />
      <Table
        rows={data.deliveries}
        id={(row) => row.id}
        empty="No quota has run low, and no account is near its expiry."
        stacked
        columns={[
          ["When", (row) => moment(row.created), "time"],
          ["Status", (row) => <Badge tone={TONES[row.status]}>{sentence(row.status)}</Badge>],
          ["Event", about, "line"],
          ["Answer", (row) => row.answer],
          ["Attempts", (row) => row.attempts, "number wide"],
          ["", retry, "controls"],
        ]}
      />
    </Card>
  );
}
