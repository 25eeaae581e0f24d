// Connects, subscribes, events and errors as they happen. Workers record them only while this polls.
import { useEffect, useRef, useState } from "preact/hooks";
import { call, path } from "../api";
import { type Field, Form } from "../form";
import { asText, clock, plural, words } from "../format";
import { Badge, Card, Choice, contains, Notice, Payload, Search, Table, type Tone } from "../ui";
import type { TabProps } from "./page";

type Happening = {
  time: number;
  kind: string;
  socket_id?: string;
  channel?: string;
  event?: string;
  detail?: unknown;
  length?: number; // Of a detail that was cut.
};
type Page = { events: Happening[]; next: string; skipped: number };

const KEPT = 500;
const POLL_MS = 500;
const TAP_CLOSES_MS = 5000;

const GROUPS = {
  All: [],
  Events: ["event", "client_event"],
  Clients: ["connect", "disconnect", "subscribe", "unsubscribe", "signin"],
  Errors: ["error"],
} as Record<string, string[]>;
const TONES: Record<string, Tone> = { event: "good", client_event: "good", error: "bad" };

const EVENT: Field[] = [
  { name: "channel", label: "Channel", required: true },
  { name: "event", label: "Event", required: true },
  { name: "data", label: "Data", kind: "code" },
];
const EXAMPLE = { channel: "my-channel", event: "my-event", data: '{"message": "hello"}' };

const EMPTY = { events: [] as (Happening & { key: number })[], skipped: 0, interrupted: false };

function useTap(url: string) {
  const [seen, setSeen] = useState(EMPTY);
  const [state, setState] = useState<Error | "listening">();
  const place = useRef({ next: "", skipped: 0 });
  useEffect(() => {
    let [heard, timer, open] = [0, 0, true];
    // It polls in a hidden tab too: people switch to their own app to make something happen.
    const poll = async () => {
      try {
        const page = await call<Page>("GET", url + path`/events?after=${place.current.next}`);
        if (!open) return;
        const interrupted = heard > 0 && Date.now() - heard > TAP_CLOSES_MS;
        const skipped = Math.max(page.skipped - place.current.skipped, 0);
        if (page.events.length || skipped || interrupted)
          setSeen((before) => {
            const first = (before.events[0]?.key ?? 0) + 1;
            const added = page.events.map((event, index) => ({ ...event, key: first + index })).reverse();
            return {
              events: [...added, ...before.events].slice(0, KEPT),
              skipped: before.skipped + skipped,
              interrupted: before.interrupted || interrupted,
            };
          });
        [place.current, heard] = [page, Date.now()];
        setState("listening");
      } catch (error) {
        setState(error as Error);
      }
      if (open) timer = setTimeout(poll, POLL_MS);
    };
    poll();
    return () => ((open = false), clearTimeout(timer), setState(undefined));
  }, [url]);
  return { ...seen, state, clear: () => setSeen(EMPTY) };
}

export function Debug({ url }: TabProps) {
  // A pause only holds the list still. Listening goes on.
  const [paused, setPaused] = useState<typeof EMPTY.events>();
  const [wanted, setWanted] = useState("");
  const [group, setGroup] = useState("All");
  const { events: latest, skipped, interrupted, state, clear } = useTap(url);
  const events = paused ?? latest;
  const waiting = (latest[0]?.key ?? 0) - (events[0]?.key ?? 0);
  const rows = events.filter(
    (row) =>
      (group === "All" || GROUPS[group].includes(row.kind)) &&
      contains(wanted, row.kind, row.socket_id, row.channel, row.event, asText(row.detail)),
  );
  const controls = (
    <>
      <Badge tone={state === "listening" && !paused ? "good" : "plain"}>
        {paused ? "Paused" : state === "listening" ? "Listening" : "Connecting…"}
      </Badge>
      <button onClick={() => setPaused(paused ? undefined : latest)}>{paused ? "Resume" : "Pause"}</button>
      <button onClick={() => (clear(), setPaused(paused && []))}>Clear</button>
    </>
  );
  return (
    <div class="debug">
      <Card title="As it happens" actions={controls}>
        <div class="filters">
          <Choice label="Show" options={Object.keys(GROUPS)} value={group} onPick={setGroup} />
          <Search label="Filter" value={wanted} onInput={setWanted} />
        </div>
        {state instanceof Error && <Notice tone="warn">Not listening: {state.message}.</Notice>}
        {skipped > 0 && (
          <Notice tone="warn">
            The app is busy, so this is a sample: {plural(skipped, "event")} left out.
          </Notice>
        )}
        {waiting > 0 && (
          <Notice tone={waiting > KEPT ? "warn" : "plain"}>
            {plural(waiting, "event")} came during the pause.
            {waiting > KEPT && ` Only the latest ${KEPT} are kept.`}
          </Notice>
        )}
        {interrupted && (
          <Notice tone="warn">Listening was interrupted, so some events may be missing.</Notice>
        )}
        <Table
          rows={rows}
          id={(row) => row.key}
          empty={events.length ? "Nothing matches." : "Nothing yet. Connect a client, or send an event."}
          columns={[
            ["Time", (row) => clock(row.time), "time wide"],
            ["What", (row) => <Badge tone={TONES[row.kind]}>{words(row.kind)}</Badge>],
            ["Socket", (row) => <code>{row.socket_id}</code>, "time wide"],
            ["Detail", (row) => <Detail {...row} />, "grow"],
          ]}
        />
      </Card>
      <Card title="Send an event">
        <Form
          fields={EVENT}
          values={EXAMPLE}
          submit="Send"
          done="Sent"
          keep
          onSubmit={(edits) => {
            const event = { ...EXAMPLE, ...edits };
            return call("POST", `${url}/events`, { ...event, data: event.data ?? "" });
          }}
        />
      </Card>
    </div>
  );
}

function Detail({ channel, event, detail, length }: Happening) {
  return (
    <>
      {event && <b>{event}</b>} {event && channel && "on"} {channel && <code>{channel}</code>}
      {detail != null && <Payload text={asText(detail)} length={length} />}
    </>
  );
}
