import { useState } from "preact/hooks";
import { change, path, useAction, useLive } from "../api";
import { Edit } from "../edit";
import type { Field } from "../form";
import { instant, sentence } from "../format";
import type { AppStats } from "../types";
import { Badge, Card, Choice, Failure, Loaded, Meter, Notice, ReadOnly, Table, type Tone } from "../ui";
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
  retryable?: boolean;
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

const GIVEN_UP = ["failed", "refused", "dropped", "abandoned"];
const TALLIES = {
  Delivered: ["delivered"],
  Waiting: ["pending"],
  "Failed attempts": ["failed_attempts"],
  "Given up": GIVEN_UP,
  "No longer kept for a retry": ["evicted_retries"],
};

export function Webhooks({ app, url }: TabProps) {
  const recent = useLive<{ deliveries: Delivery[] }>(`${url}/deliveries`);
  const counts = useLive<AppStats>(`${url}/stats`).data?.webhooks;
  const [show, setShow] = useState("All");
  const { busy, error, run } = useAction();
  const retry = (label: string, at: string) => (
    <button disabled={busy} onClick={() => run(() => change("POST", `${url}/${at}/retry`))}>
      {label}
    </button>
  );
  const lost = recent.data?.deliveries.filter((row) => row.retryable && GIVEN_UP.includes(row.status)) ?? [];
  const controls = (
    <>
      <Choice label="Show" options={["All", "Given up"]} value={show} onPick={setShow} />
      {lost.length > 0 && retry("Retry all that were given up", "deliveries")}
    </>
  );
  return (
    <>
      <Card title="Counted since the worker started">
        <div class="meters tallies">
          {Object.entries(TALLIES).map(([label, names]) => (
            <Meter label={label} used={counts && names.reduce((sum, name) => sum + (counts[name] ?? 0), 0)} />
          ))}
        </div>
      </Card>
      <Card title="Recent deliveries" actions={controls}>
        <Failure error={error} />
        <Loaded from={recent}>
          {({ deliveries }) => (
            <Table
              rows={show === "All" ? deliveries : lost}
              id={(row) => row.id}
              empty={app.webhooks.length ? "There are none." : "This app has no webhooks."}
              stacked
              columns={[
                ["Time", (row) => instant(row.time), "time"],
                ["Status", (row) => <Badge tone={TONES[row.status] ?? "bad"}>{sentence(row.status)}</Badge>],
                ["Events", (row) => [...new Set(row.events)].join(", ")],
                ["To", (row) => <code>{row.url}</code>, "line"],
                ["Answer", answer],
                ["Attempts", (row) => row.attempts, "number wide"],
                ["", (row) => row.retryable && retry("Retry", path`deliveries/${row.id}`), "controls"],
              ]}
            />
          )}
        </Loaded>
      </Card>
      <Card title="Endpoints">
        {app.read_only && <ReadOnly noun="app" />}
        {!app.subscription_count && app.webhooks.some(wantsCounts) && (
          <Notice tone="warn">
            subscription_count is sent only with “Subscription counts” on, under{" "}
            <a href={`#/${url}/settings`}>Settings</a>.
          </Notice>
        )}
        <Edit url={url} values={app} fields={[ENDPOINTS]} locked={app.read_only} />
      </Card>
    </>
  );
}

/** One that takes every kind has not asked for them. */
const wantsCounts = ({ events }: { events: string[] }) =>
  events.includes("subscription_count") && events.length < KINDS.length;

function answer({ status, error, http_status }: Delivery) {
  const last = error ?? http_status;
  if (status !== "sending") return last;
  return last ? `Waiting for an answer. Last time: ${last}` : "Waiting for an answer";
}
