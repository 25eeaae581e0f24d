// What an account or an app has used, against what it may.
import { path, useLive, useResource } from "../api";
import { bytes, count, utcDay } from "../format";
import type { Account, Activity, App, AppSummary, DayOfUsage, Plan } from "../types";
import { Card, type Column, Loaded, Meter, Table } from "../ui";

const messagesIn = (days?: DayOfUsage[]) => days?.reduce((sum, day) => sum + day.amounts.messages, 0);

/** A plan's limits are on the sum of the account's apps. With `app`, that app's own part comes first. */
export function Usage({
  account,
  app,
  connections,
}: {
  account: string | null;
  app?: App;
  connections?: number;
}) {
  const owner = useResource<Account>(account && path`accounts/${account}`).data;
  const plan = useResource<Plan>(owner?.plan ? path`plans/${owner.plan}` : null).data;
  const known = owner && (plan || !owner.plan);
  const apps = useResource<AppSummary[]>(account && path`apps?account=${account}`, 30_000).data;
  const activity = useLive<Activity>(account && path`activity?account=${account}`, 5000).data;
  const scope = account ? path`account=${account}` : path`app=${app!.id}`;
  const today = useLive<DayOfUsage[]>(`usage?${scope}&since=${utcDay()}`, 5000).data;
  const csv = app ? path`app=${app.id}` : scope;
  const all = app ? ", all apps" : "";
  return (
    <Card
      title={plan ? `Usage of the ${plan.name} plan` : "Usage"}
      actions={
        <a href={`api/v1/usage.csv?${csv}`} download>
          Download CSV
        </a>
      }
    >
      <div class="meters">
        {app && <Meter label="Connections" used={connections} limit={app.max_connections} />}
        {app && (
          <Meter label="Messages today" used={messagesIn(today?.filter((day) => day.app === app.id))} />
        )}
        {known && (
          <>
            <Meter
              label={`Connections${all}`}
              used={activity?.totals.connections}
              limit={plan?.max_connections}
            />
            <Meter label={`Messages today${all}`} used={messagesIn(today)} limit={plan?.messages_per_day} />
            {!app && <Meter label="Apps" used={apps?.length} limit={plan?.max_apps} />}
          </>
        )}
      </div>
    </Card>
  );
}

const TELEMETRY = [
  ["Samples", "samples", count],
  ["Log lines", "log_lines", count],
  ["Logs", "log_bytes", bytes],
  ["New log streams", "new_streams", count],
  ["Spans", "spans", count],
  ["Traces", "trace_bytes", bytes],
] as const;

export function UsageByDay({ account }: { account: string }) {
  const usage = useResource<DayOfUsage[]>(path`usage?account=${account}&since=${utcDay(29)}`, 5000);
  const apps = useResource<AppSummary[]>(path`apps?account=${account}`, 30_000).data;
  return (
    <Card title="The last 30 days">
      <Loaded from={usage}>
        {(days) => (
          <Table
            rows={days.toReversed()}
            empty="Nothing has been used yet."
            columns={[
              ["Day (UTC)", (row) => row.day, "day"],
              ["App", (row) => apps?.find((app) => app.id === row.app)?.name ?? row.app],
              ["Messages", (row) => count(row.amounts.messages), "number"],
              ["Peak connections", (row) => count(row.amounts.peak_connections), "number"],
              ...TELEMETRY.filter(([, unit]) => days.some((day) => unit in day.amounts)).map(
                ([title, unit, format]): Column<DayOfUsage> => [title, (row) => format(row.amounts[unit] ?? 0), "number"],
              ),
            ]}
          />
        )}
      </Loaded>
    </Card>
  );
}
