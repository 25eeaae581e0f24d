import { useResource } from "../api";
import { moment } from "../format";
import { Card, Heading, Loaded, Table, usePages } from "../ui";

type Action = { id: number; time: number; actor: string; action: string; target: string; detail: string };

const PAGE = 50;

export function Log() {
  const { start, paging } = usePages<number>();
  const actions = useResource<Action[]>(`actions?limit=${PAGE}${start ? `&before=${start}` : ""}`);
  return (
    <>
      <Heading title="Log" />
      <Card title="Admin actions" actions={paging(actions.data?.[PAGE - 1]?.id, "Newer", "Older")}>
        <Loaded from={actions}>
          {(rows) => (
            <Table
              rows={rows}
              empty="Nothing has been done yet."
              stacked
              columns={[
                ["When", (row) => moment(row.time), "time"],
                ["Who", (row) => row.actor, "time"],
                [
                  "What",
                  (row) => (
                    <>
                      <code>{row.action}</code> {row.target}
                    </>
                  ),
                  "line",
                ],
                ["Detail", (row) => row.detail, "line"],
              ]}
            />
          )}
        </Loaded>
      </Card>
    </>
  );
}
