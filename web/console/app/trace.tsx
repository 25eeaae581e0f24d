// What became of an app's recent events and sockets. It holds still while it is read.
import { useEffect, useState } from "preact/hooks";
import { path, refreshAll, useLive } from "../api";
import { count, instant, plural, words } from "../format";
import type { Counts } from "../types";
import { Badge, Card, Choice, Loaded, Notice, Payload, Search, Table, type Tone } from "../ui";
import type { TabProps } from "./page";

type Entry = {
  time: number;
  kind: "event" | "duplicate" | "refusal" | "loss" | "close";
  name: string;
  channels?: string[];
  socket_id?: string;
  user_id?: string;
  address?: string;
  detail?: string;
  recipients?: number;
  nearest?: string;
  size?: number;
  data?: string;
  times?: number;
};
type Found = { entries: Entry[]; total: number; skipped: Counts; since: Counts; unanswered: string[] };

const HOUR_MS = 3_600_000;
const BY = { channel: "Channel", user: "User id", socket: "Socket id" };
const KINDS: Record<string, string[]> = {
  All: [],
  Events: ["event", "duplicate"],
  Refusals: ["refusal", "loss"],
  Closes: ["close"],
};
const TONES: Record<string, Tone> = { event: "good", duplicate: "warn", refusal: "bad", loss: "bad" };

/** The search is in the page's address, so that it can be passed on. */
export const traceLink = (url: string, search: Record<string, string>) =>
  `#/${url}` + path`/trace/${new URLSearchParams(search).toString()}`;

export function Trace({ app, url, subject = "" }: TabProps) {
  const given = new URLSearchParams(subject);
  const wanted = Object.fromEntries(Object.keys(BY).map((by) => [by, given.get(by) ?? ""]));
  const [typed, setTyped] = useState(wanted);
  const [show, setShow] = useState("All");
  useEffect(() => setTyped(wanted), [subject]);
  const query = new URLSearchParams([...Object.entries(wanted), ...KINDS[show].map((kind) => ["kind", kind])]);
  const found = useLive<Found>(`${url}/trace?${query}`, HOUR_MS);
  const search = (event: Event) => {
    event.preventDefault();
    const terms = Object.entries(typed).map(([by, text]) => [by, text.trim()]);
    if (terms.every(([by, text]) => text === wanted[by])) refreshAll();
    else location.hash = traceLink(url, Object.fromEntries(terms.filter(([, text]) => text)));
  };
  return (
    <Card
      title="Where did a message go?"
      actions={<Choice label="Show" options={Object.keys(KINDS)} value={show} onPick={setShow} />}
    >
      <form class="actions terms" role="search" onSubmit={search}>
        {Object.entries(BY).map(([by, label]) => (
          <Search label={label} value={typed[by]} onInput={(text) => setTyped({ ...typed, [by]: text })} />
        ))}
        <button class="primary">Search</button>
      </form>
      <Loaded from={found}>
        {({ entries, total, skipped, since, unanswered }) => (
          <>
            {Object.values(skipped).some(Boolean) && (
              <Notice tone="warn">The app was busy, so this is a sample: {tally(skipped)} left out.</Notice>
            )}
            {unanswered.map((problem) => (
              <Notice tone="warn">This is incomplete: {problem}.</Notice>
            ))}
            <Table
              rows={entries}
              stacked
              empty={
                Object.keys(since).length
                  ? "Nothing matches."
                  : "Nothing has happened lately. A request that is missing here named another app or server."
              }
              columns={[
                ["Time", (entry) => instant(entry.time), "time"],
                ["What", (entry) => <Outcome {...entry} />],
                ["Detail", (entry) => <Detail entry={entry} url={url} />, "grow line"],
                ["Who", (entry) => <Who entry={entry} url={url} />, "who-by line"],
              ]}
            />
            <small>
              {entries.length < total && `The latest ${count(entries.length)} of ${count(total)} are listed. `}
              {Object.entries(since).map(([ring, time]) => `${words(ring)} go back to ${instant(time)}. `)}
              {!app.trace_payloads && (
                <>
                  Events' data is not kept; see <a href={`#/${url}/settings`}>the settings</a>.
                </>
              )}
            </small>
          </>
        )}
      </Loaded>
    </Card>
  );
}

const tally = (skipped: Counts) =>
  Object.entries(skipped)
    .filter(([, times]) => times)
    .map(([ring, times]) => plural(times, ring.slice(0, -1)))
    .join(", ");

function Outcome({ kind, recipients }: Entry) {
  if (recipients === undefined) return <Badge tone={TONES[kind]}>{words(kind)}</Badge>;
  return (
    <Badge tone={recipients ? "good" : "warn"}>To {recipients ? plural(recipients, "socket") : "nobody"}</Badge>
  );
}

function Detail({ entry, url }: { entry: Entry; url: string }) {
  const { kind, name, channels, nearest, detail, times, data, size } = entry;
  return (
    <>
      <b>{name}</b> {times && <small>{count(times)} times</small>}{" "}
      {channels && (
        <>
          {kind === "close" ? "while on" : "on"} <code>{channels.join(", ")}</code>
        </>
      )}
      {nearest && (
        <p>
          Did you mean <a href={traceLink(url, { channel: nearest })}>{nearest}</a>? It has subscribers now.
        </p>
      )}
      {detail && <p>{detail}</p>}
      {data !== undefined && <Payload text={data} length={size} />}
    </>
  );
}

function Who({ entry: { user_id: user, socket_id: socket, address }, url }: { entry: Entry; url: string }) {
  return (
    <>
      {user && <a href={traceLink(url, { user })}>{user}</a>}
      {socket && <a href={traceLink(url, { socket })}>{socket}</a>}
      {address && <small>{address}</small>}
    </>
  );
}
