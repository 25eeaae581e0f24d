import { useState } from "preact/hooks";
import { useResource } from "../api";
import { moment } from "../format";
import { Card, Heading, Loaded, Table } from "../ui";

type Action = { id: number; time: number; actor: string; action: string; target: string; detail: string };

const PAGE = 50;

export function Log() {
  const [starts, setStarts] = useState<number[]>([]);
  const actions = useResource<Action[]>(
    `actions?limit=${PAGE}${starts.length ? `&before=${starts.at(-1)}` : ""}`,
  );
  const last = actions.data?.[PAGE - 1];
  const paging = (
    <>
      <button disabled={!starts.length} onClick={() => setStarts(starts.slice(0, -1))}>
        Newer
      </button>
      <button disabled={!last} onClick={() => setStarts([...starts, last!.id])}>
        Older
      </button>
    </>
  );
  return (
    <>
      <Heading title="Log" />
      <Card title="Admin actions" actions={paging}>
        <Loaded from={actions}>
          {(rows) => (
            <Table
              rows={rows}
              empty="Nothing has been done yet."
              columns={[
                ["When", (row) => moment(row.time), "time"],
                ["Who", (row) => row.actor, "time"],
                ["What", (row) => <code>{row.action}</code>],
                ["To", (row) => row.target],
                ["Detail", (row) => row.detail, "wide"],
              ]}
            />
          )}
        </Loaded>
      </Card>
    </>
  );
}
