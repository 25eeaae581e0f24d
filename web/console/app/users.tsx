// A user's sockets, on every worker.
import { path, useLive } from "../api";
import { count } from "../format";
import { Card, Loaded, LookUp, Table } from "../ui";
import type { TabProps } from "./page";
import { traceLink } from "./trace";

type Socket = {
  socket_id: string;
  address: string;
  worker: string;
  signed_in: boolean;
  channels: string[];
  subscriptions: number;
};

export function Users({ url, subject: user = "" }: TabProps) {
  const found = useLive<{ sockets: Socket[]; total: number }>(
    user ? url + path`/sockets?user=${user}` : null,
    3000,
  );
  const channels = (socket: Socket) => (
    <>
      <code>{socket.channels.join(", ")}</code>{" "}
      {socket.subscriptions > socket.channels.length &&
        `and ${count(socket.subscriptions - socket.channels.length)} more`}
    </>
  );
  return (
    <Card title="A user's sockets" actions={<LookUp label="User id" at={`${url}/users`} value={user} />}>
      {!user ? (
        <p class="empty">Name a user who has signed in, or is a member of a presence channel.</p>
      ) : (
        <Loaded from={found}>
          {({ sockets, total }) => (
            <>
              <Table
                rows={sockets}
                id={(socket) => socket.socket_id}
                stacked
                empty={`${user} has no socket now.`}
                columns={[
                  ["Socket", (socket) => <code>{socket.socket_id}</code>],
                  ["As", (socket) => (socket.signed_in ? "Signed in" : "Member"), "time wide"],
                  ["Address", (socket) => socket.address, "time"],
                  ["Worker", (socket) => socket.worker, "time wide"],
                  ["Channels", channels, "grow line"],
                ]}
              />
              {sockets.length < total && (
                <p class="empty">{`${count(sockets.length)} of ${count(total)} are listed.`}</p>
              )}
              <a href={traceLink(url, { user })}>This user in the trace</a>
            </>
          )}
        </Loaded>
      )}
    </Card>
  );
}
