import { change, path, useResource } from "../api";
import { APP_LIMITS } from "../app/limits";
import { Edit } from "../edit";
import { type Field, Form } from "../form";
import { count, visible } from "../format";
import type { Plan } from "../types";
import { Badge, Card, Confirm, Dialog, Heading, Loaded, Table } from "../ui";

const LIMITS = [
  { name: "max_apps", label: "Apps" },
  { name: "max_connections", label: "Connections" },
  { name: "messages_per_day", label: "Messages a day", hint: "An event, and each delivery of it." },
  { name: "publish_rate", label: "Publish rate", hint: "Such as 50/s or 1000/min." },
  { name: "read_rate", label: "Read rate" },
  { name: "connect_rate", label: "Connect rate" },
  { name: "max_event_size", label: "Event size", kind: "size", placeholder: "Each app's own" },
  { name: "max_history", label: "History a channel", hint: "In events." },
  { name: "max_history_size", label: "History an app", kind: "size", hint: "Such as 64MB." },
  { name: "max_series", label: "Telemetry series an app" },
  { name: "max_new_series", label: "New series a day, an app" },
  { name: "samples_per_day", label: "Samples a day" },
  { name: "log_bytes_per_day", label: "Logs a day", kind: "size", hint: "Such as 5GB." },
  { name: "trace_bytes_per_day", label: "Traces a day", kind: "size" },
  { name: "max_streams", label: "Log streams" },
  { name: "max_new_streams", label: "New log streams a day" },
  { name: "intake_rate", label: "Writes from a token" },
  { name: "max_tokens", label: "Tokens of each kind, an app" },
  { name: "max_queries", label: "Queries at once, an app" },
  { name: "max_query_range", label: "Range of a query", kind: "time" },
  { name: "query_timeout", label: "Duration of a query", kind: "time" },
].map((field) => ({ placeholder: "No limit", ...field }) as Field);

const SWITCHES = {
  client_events: "Client events",
  subscription_count: "Subscription counts",
  watchlists: "Watchlists",
};
const DEFAULTS: Field = {
  name: "app_defaults",
  label: "New apps start with",
  hint: "Copied into each app that an account makes. Empty is the server's default.",
  group: [
    ...APP_LIMITS.map((field) => ({ ...field, label: `${field.label}, a new app`, hint: undefined })),
    ...Object.entries(SWITCHES).map(([name, label]): Field => ({
      name,
      label,
      kind: "select",
      options: ["", "true", "false"],
    })),
  ],
};
const FIELDS = [...LIMITS, DEFAULTS];

const limit = (value: number | null) => (value === null ? "No limit" : count(value));

export function Plans() {
  const plans = useResource<Plan[]>("plans");
  return (
    <>
      <Heading title="Plans">
        <Dialog label="New plan" kind="primary">
          {(close) => (
            <Form
              fields={[{ name: "name", label: "Name", required: true }, ...FIELDS]}
              submit="Create plan"
              onSubmit={(given) => change("POST", "plans", given).then(close)}
              onCancel={close}
            />
          )}
        </Dialog>
      </Heading>
      <Card title="All plans">
        <Loaded from={plans}>
          {(all) => (
            <Table
              rows={all}
              id={(plan) => plan.name}
              empty="No plans yet. A plan limits what an account's apps use together."
              columns={[
                ["Plan", (plan) => <b>{visible(plan.name)}</b>],
                ["Apps", (plan) => limit(plan.max_apps), "number wide"],
                ["Connections", (plan) => limit(plan.max_connections), "number"],
                ["Messages a day", (plan) => limit(plan.messages_per_day), "number wide"],
                ["Publish rate", (plan) => plan.publish_rate ?? "No limit", "number wide"],
                [
                  "",
                  (plan) => (plan.read_only ? <Badge>From the file</Badge> : <Controls plan={plan} />),
                  "controls",
                ],
              ]}
            />
          )}
        </Loaded>
      </Card>
    </>
  );
}

function Controls({ plan }: { plan: Plan }) {
  const url = path`plans/${plan.name}`;
  return (
    <>
      <Dialog label="Edit" title={`Edit ${plan.name}`}>
        {(close) => <Edit url={url} values={plan} fields={FIELDS} close={close} />}
      </Dialog>
      <Confirm label="Delete" action={() => change("DELETE", url)}>
        This deletes the plan {plan.name}, if no account has it.
      </Confirm>
    </>
  );
}
