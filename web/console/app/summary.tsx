import { useLive } from "../api";
import { Charts } from "../charts";
import { bytes, count, percent, words } from "../format";
import { Usage } from "../pages/usage";
import type { AppStats, Counts } from "../types";
import { Card, Loaded, Table } from "../ui";
import type { TabProps } from "./page";

type Slow = {
  socket_id: string;
  address: string;
  user_id: string | null;
  queued_bytes: number;
  fill: number;
  stalled_seconds: number;
};

export function Summary({ app, url }: TabProps) {
  const stats = useLive<AppStats>(`${url}/stats`);
  const slowest = useLive<{ connections: Slow[] }>(`${url}/slowest`, 5000);
  const now = stats.data && { ...stats.data, channels: stats.data.occupancy.channels };
  return (
    <>
      <Charts url={`${url}/charts`} now={now} error={stats.error} />
      <Usage account={app.account} app={app} connections={now?.connections} />
      <div class="halves">
        <Card title="Counted since the worker started">
          <Loaded from={stats}>
            {({ counters }) => <Tally of={counters} heading="What" empty="Nothing has happened yet." />}
          </Loaded>
        </Card>
        <Card title="Refusals">
          <Loaded from={stats}>
            {({ refusals }) => <Tally of={refusals} heading="Cause" empty="Nothing has been refused." />}
          </Loaded>
        </Card>
      </div>
      <Card title="Slowest connections">
        <Loaded from={slowest}>
          {({ connections }) => (
            <Table
              rows={connections}
              empty="Every client is keeping up."
              columns={[
                ["Socket", (row) => <code>{row.socket_id}</code>],
                ["Address", (row) => row.address, "wide"],
                ["User", (row) => row.user_id, "wide"],
                ["Waiting", (row) => bytes(row.queued_bytes), "number"],
                ["Outbox", (row) => percent(row.fill), "number"],
                ["Stalled for", (row) => `${count(row.stalled_seconds)} s`, "number wide"],
              ]}
            />
          )}
        </Loaded>
      </Card>
    </>
  );
}

function Tally(props: { of: Counts; heading: string; empty: string }) {
  return (
    <Table
      rows={Object.entries(props.of).filter(([, times]) => times)}
      empty={props.empty}
      columns={[
        [props.heading, ([key]) => <span title={key}>{words(key)}</span>],
        ["Times", ([, times]) => count(times), "number"],
      ]}
    />
  );
}
