// What a channel's history holds, newest first.
import { path, useLive } from "../api";
import { count, instant } from "../format";
import { Card, Loaded, LookUp, Payload, Table, usePages } from "../ui";
import type { TabProps } from "./page";

type Stored = { seq: number; time: number; name: string; data: string; length: number };
type Page = { events: Stored[]; first: number; head: number; next: number | null };

const DELETED = "pusher_internal:deleted";

export function History({ url, subject: channel = "" }: TabProps) {
  const { start, paging } = usePages<number>(channel);
  const before = start ? `&before=${start}` : "";
  const page = useLive<Page>(channel ? url + path`/history?channel=${channel}` + before : null, 3000);
  return (
    <Card title="History" actions={<LookUp label="Channel" at={`${url}/history`} value={channel} />}>
      {!channel ? (
        <p class="empty">Name a channel that a rule gives history. It need not be occupied.</p>
      ) : (
        <Loaded from={page}>
          {({ events, first, head, next }) => (
            <>
              <Table
                rows={events}
                id={(event) => event.seq}
                empty="It holds no events."
                columns={[
                  ["No.", (event) => event.seq, "number"],
                  ["Time", (event) => instant(event.time), "time wide"],
                  [
                    "Event",
                    (event) => (
                      <>
                        <b>{event.name === DELETED ? <i>Deleted</i> : event.name}</b>{" "}
                        <small class="narrow">{instant(event.time)}</small>
                        {event.name !== DELETED && <Payload text={event.data} length={event.length} />}
                      </>
                    ),
                    "grow",
                  ],
                ]}
              />
              <div class="buttons">
                {head >= first && <small>{`It holds ${count(first)} to ${count(head)}.`}</small>}
                {paging(next, "Newer", "Older")}
              </div>
            </>
          )}
        </Loaded>
      )}
    </Card>
  );
}
