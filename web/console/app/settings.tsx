import { call, isOperator } from "../api";
import { Edit } from "../edit";
import type { Field } from "../form";
import { count } from "../format";
import { useAccountField } from "../pages/overview";
import type { Plan } from "../types";
import { Card, Confirm, Notice, ReadOnly } from "../ui";
import { APP_LIMITS, underPlan, usePlan } from "./limits";
import type { TabProps } from "./page";

const WHEN_SLOW = ["disconnect", "drop", "latest", "block"];

const BEHAVIOUR: Field[] = [
  { name: "name", label: "Name" },
  {
    name: "allowed_origins",
    label: "Allowed origins",
    hint: "Such as *.example.com, with commas. Empty allows all.",
  },
  { name: "when_slow", label: "When a client is slow", kind: "select", options: WHEN_SLOW },
  { name: "cache_ttl", label: "Cache channels remember for", kind: "time" },
  {
    name: "auth_deadline",
    label: "Deadline to authenticate",
    kind: "time",
    hint: "Such as 30s. Empty has none.",
  },
  { name: "client_events", label: "Client events", kind: "flag", hint: "Clients may send to each other." },
  {
    name: "subscription_count",
    label: "Subscription counts",
    kind: "flag",
    hint: "Clients hear how many listen.",
  },
  { name: "watchlists", label: "Watchlists", kind: "flag", hint: "Users hear who comes online." },
  {
    name: "trace_payloads",
    label: "Data in the trace",
    kind: "flag",
    hint: "Keeps the first 1,000 characters of each event.",
  },
];

function rules(plan?: Plan): Field {
  const cap = plan?.max_history;
  const history = cap == null ? undefined : `The ${plan!.name} plan keeps at most ${count(cap)}.`;
  return {
    name: "channels",
    label: "Channel rules",
    hint: "The first rule that matches a channel applies.",
    rows: {
      noun: "rule",
      blank: {},
      ordered: true,
      fields: [
        { name: "match", label: "Channels", kind: "list", required: true, hint: "Such as chat-*, room-*." },
        { name: "history", label: "Events of history", hint: history },
        { name: "history_age", label: "Kept for", kind: "time" },
        { name: "when_slow", label: "When slow", kind: "select", options: ["", ...WHEN_SLOW] },
        {
          name: "rewind",
          label: "A new subscriber gets",
          hint: "The last events, such as 10, or an age, such as 5m.",
        },
        { name: "cache_by_name", label: "Cache each event name", kind: "flag", hint: "In cache channels." },
      ],
    },
  };
}

const COMPRESSION: Field = {
  name: "compression",
  label: "Compression",
  kind: "flag",
  hint: "Saves traffic, and costs the server time.",
};
const ENABLED: Field = {
  name: "enabled",
  label: "Enabled",
  kind: "flag",
  hint: "Turning it off closes the app's sockets.",
};

export function Settings({ app, url }: TabProps) {
  const owner = useAccountField("Its plan applies as well.");
  const plan = usePlan(app.account);
  const remove = (
    <Confirm label="Delete app" action={() => call("DELETE", url).then(() => (location.hash = "#/"))}>
      This deletes {app.name ?? app.id} with its history, and closes its sockets. It cannot be undone.
    </Confirm>
  );
  return (
    <>
      {app.read_only && <ReadOnly noun="app" />}
      <Card title="Behaviour" actions={!app.read_only && remove}>
        <Edit url={url} values={app} fields={[...BEHAVIOUR, rules(plan)]} locked={app.read_only} />
      </Card>
      <Card title="Limits">
        {!isOperator() && <Notice>Only the operator can change these.</Notice>}
        <Edit
          url={url}
          values={app}
          fields={[...owner, ...underPlan(APP_LIMITS, app, plan), COMPRESSION, ENABLED]}
          locked={app.read_only || !isOperator()}
        />
      </Card>
    </>
  );
}
