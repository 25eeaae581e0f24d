import { useState } from "preact/hooks";
import { path, useLive } from "../api";
import { asText, count } from "../format";
import { Card, Dialog, Loaded, Search, Table } from "../ui";
import type { TabProps } from "./page";

type Channel = { name: string; subscription_count: number; user_count: number | null };
type Member = { id: string; info: unknown };

const Shown = ({ shown, total }: { shown: number; total: number }) =>
  shown < total ? <p class="empty">{`${count(shown)} of ${count(total)} are listed.`}</p> : null;

export function Channels({ url }: TabProps) {
  const [prefix, setPrefix] = useState("");
  const found = useLive<{ channels: Channel[]; total: number }>(url + path`/channels?prefix=${prefix}`, 3000);
  const members = ({ name, user_count }: Channel) =>
    user_count !== null && (
      <Dialog label={`Show ${count(user_count)}`} title={`Members of ${name}`}>
        {(close) => <Members url={url + path`/members?channel=${name}`} close={close} />}
      </Dialog>
    );
  return (
    <Card
      title="Occupied channels"
      actions={<Search label="Name starts with" value={prefix} onInput={setPrefix} />}
    >
      <Loaded from={found}>
        {({ channels, total }) => (
          <>
            <Table
              rows={channels}
              id={(channel) => channel.name}
              empty={
                prefix ? "No occupied channel starts with that." : "No client is subscribed to a channel."
              }
              columns={[
                ["Channel", (channel) => <code>{channel.name}</code>],
                ["Subscriptions", (channel) => count(channel.subscription_count), "number"],
                ["Members", members, "controls"],
              ]}
            />
            <Shown shown={channels.length} total={total} />
          </>
        )}
      </Loaded>
    </Card>
  );
}

function Members({ url, close }: { url: string; close(): void }) {
  const found = useLive<{ members: Member[]; total: number }>(url, 3000);
  return (
    <>
      <Loaded from={found}>
        {({ members, total }) => (
          <>
            <Table
              rows={members}
              empty="Everyone has left."
              columns={[
                ["User", (member) => member.id],
                ["Info", (member) => <code>{asText(member.info)}</code>],
              ]}
            />
            <Shown shown={members.length} total={total} />
          </>
        )}
      </Loaded>
      <div class="buttons">
        <button onClick={close}>Close</button>
      </div>
    </>
  );
}
