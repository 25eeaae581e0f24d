import { useState } from "preact/hooks";
import { path, useLive } from "../api";
import { count } from "../format";
import { Card, Dialog, Loaded, Search, Table, usePages } from "../ui";
import type { TabProps } from "./page";

type Channel = { name: string; subscription_count: number; user_count: number | null; has_history: boolean };
type Members = { members: { id: string; info_text: string }[]; total: number; next: string | null };

export function Channels({ url }: TabProps) {
  const [wanted, setWanted] = useState("");
  const found = useLive<{ channels: Channel[]; total: number }>(
    url + path`/channels?search=${wanted.trim()}`,
    3000,
  );
  const controls = ({ name, user_count, has_history }: Channel) => (
    <>
      {has_history && <a href={`#/${url}` + path`/history/${name}`}>History</a>}
      {user_count !== null && (
        <Dialog label={`Show ${count(user_count)}`} title={`Members of ${name}`}>
          {(close) => <MemberList url={url} channel={name} close={close} />}
        </Dialog>
      )}
    </>
  );
  return (
    <Card
      title="Occupied channels"
      actions={<Search label="Find a channel" value={wanted} onInput={setWanted} />}
    >
      <Loaded from={found}>
        {({ channels, total }) => (
          <>
            <Table
              rows={channels}
              id={(channel) => channel.name}
              stacked
              empty={
                wanted ? "No occupied channel has that in its name." : "No client is subscribed to a channel."
              }
              columns={[
                ["Channel", (channel) => <code>{channel.name}</code>, "grow line"],
                [
                  "Subscriptions",
                  (channel) => (
                    <>
                      {count(channel.subscription_count)} <small class="narrow">subscribed</small>
                    </>
                  ),
                  "number",
                ],
                ["Members", controls, "controls"],
              ]}
            />
            {channels.length < total && (
              <p class="empty">{`The busiest ${count(channels.length)} of ${count(total)} are listed.`}</p>
            )}
          </>
        )}
      </Loaded>
    </Card>
  );
}

function MemberList({ url, channel, close }: { url: string; channel: string; close(): void }) {
  const [wanted, setWanted] = useState("");
  const { start = "", paging } = usePages<string>(wanted);
  const found = useLive<Members>(
    url + path`/members?channel=${channel}&search=${wanted.trim()}&after=${start}`,
    3000,
  );
  return (
    <>
      <div class="filters">
        <Search label="Find a user id" value={wanted} onInput={setWanted} />
        <small>{found.data && `${count(found.data.total)} found`}</small>
      </div>
      <Loaded from={found}>
        {({ members }) => (
          <Table
            rows={members}
            all
            empty={wanted ? "No member's id has that in it." : "Everyone has left."}
            columns={[
              ["User", ({ id }) => <a href={`#/${url}` + path`/users/${id}`}>{id}</a>],
              ["Info", (member) => <code>{member.info_text}</code>, "grow"],
            ]}
          />
        )}
      </Loaded>
      <div class="buttons">
        {paging(found.data?.next, "Previous", "Next")}
        <button onClick={close}>Close</button>
      </div>
    </>
  );
}
