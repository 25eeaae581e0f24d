import { change, path, useAction, useLive } from "../api";
import { type Field, Form } from "../form";
import { clock, sentence } from "../format";
import { Badge, Card, Failure, Loaded, ReadOnly, Table, type Tone } from "../ui";
import type { TabProps } from "./page";

type Delivery = {
  id: string;
  url: string;
  events: string[];
  status: string;
  http_status: number | null;
  error: string | null;
  attempts: number;
  time: number;
};

const KINDS = [
  "channel_occupied",
  "channel_vacated",
  "member_added",
  "member_removed",
  "client_event",
  "cache_miss",
  "subscription_count",
];
const TONES: Record<string, Tone> = { delivered: "good", sending: "plain", retrying: "warn" };

const ENDPOINTS: Field = {
  name: "webhooks",
  label: "Webhooks",
  hint: "Each gets signed requests about the events that you choose.",
  rows: {
    noun: "webhook",
    blank: { events: KINDS },
    fields: [
      { name: "url", label: "URL", required: true },
      { name: "channels", label: "Channels", hint: "Such as chat-*, with commas. Empty is all." },
      { name: "events", label: "Events", kind: "several", options: KINDS },
      { name: "batch", label: "Several events in one request", kind: "flag" },
    ],
  },
};

export function Webhooks({ app, url }: TabProps) {
  const recent = useLive<{ deliveries: Delivery[] }>(`${url}/deliveries`);
  const { busy, error, run } = useAction();
  const retry = ({ id, status }: Delivery) =>
    !["delivered", "sending"].includes(status) && (
      <button disabled={busy} onClick={() => run(() => change("POST", url + path`/deliveries/${id}/retry`))}>
        Retry
      </button>
    );
  return (
    <>
      <Card title="Recent deliveries">
        <Failure error={error} />
        <Loaded from={recent}>
          {({ deliveries }) => (
            <Table
              rows={deliveries}
              id={(row) => row.id}
              empty={app.webhooks.length ? "Nothing has been sent yet." : "This app has no webhooks."}
              columns={[
                ["Time", (row) => clock(row.time), "time wide"],
                ["Status", (row) => <Badge tone={TONES[row.status] ?? "bad"}>{sentence(row.status)}</Badge>],
                ["Events", (row) => [...new Set(row.events)].join(", ")],
                ["To", (row) => <code>{row.url}</code>, "wide"],
                ["Answer", (row) => row.error ?? row.http_status],
                ["Attempts", (row) => row.attempts, "number wide"],
                ["", retry, "controls"],
              ]}
            />
          )}
        </Loaded>
      </Card>
      <Card title="Endpoints">
        {app.read_only && <ReadOnly noun="app" />}
        <Form
          fields={[ENDPOINTS]}
          values={app}
          locked={app.read_only}
          submit="Save"
          done="Saved"
          onSubmit={(edits) => change("PATCH", url, edits)}
        />
      </Card>
    </>
  );
}
