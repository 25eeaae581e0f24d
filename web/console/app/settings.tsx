import { call, change, isOperator } from "../api";
import { type Field, Form } from "../form";
import { useAccountField } from "../pages/overview";
import { Card, Confirm, Notice, ReadOnly } from "../ui";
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
    name: "channels",
    label: "Channel rules",
    hint: "The first rule that matches a channel applies.",
    rows: {
      noun: "rule",
      blank: {},
      fields: [
        { name: "match", label: "Channels", required: true, hint: "Such as chat-*." },
        { name: "history", label: "Events of history" },
        { name: "history_age", label: "Kept for", kind: "time" },
        { name: "when_slow", label: "When slow", kind: "select", options: ["", ...WHEN_SLOW] },
      ],
    },
  },
];

const LIMITS: Field[] = [
  { name: "max_connections", label: "Connections", placeholder: "No limit" },
  { name: "max_channels_per_connection", label: "Channels a connection" },
  { name: "max_presence_members", label: "Members a channel" },
  { name: "max_member_size", label: "Member size", kind: "size" },
  { name: "max_event_size", label: "Event size", kind: "size" },
  { name: "max_batch", label: "Events a batch" },
  { name: "max_history_size", label: "History size", kind: "size" },
  { name: "frame_rate", label: "Frames from a socket" },
  { name: "frame_burst", label: "Burst of frames" },
  { name: "user_rate", label: "Frames from a user" },
  { name: "publish_rate", label: "Publish rate", placeholder: "No limit", hint: "Such as 50/s or 1000/min." },
  { name: "read_rate", label: "Read rate", placeholder: "No limit" },
  { name: "connect_rate", label: "Connect rate", placeholder: "No limit" },
  { name: "address_rate", label: "Rate for one address", placeholder: "No limit" },
  { name: "enabled", label: "Enabled", kind: "flag", hint: "Turning it off closes the app's sockets." },
];

export function Settings({ app, url }: TabProps) {
  const owner = useAccountField("Its plan applies as well.");
  const form = {
    values: app,
    submit: "Save",
    done: "Saved",
    onSubmit: (edits: unknown) => change("PATCH", url, edits),
  };
  const remove = (
    <Confirm label="Delete app" action={() => call("DELETE", url).then(() => (location.hash = "#/"))}>
      This deletes {app.name ?? app.id} and closes its sockets. It cannot be undone.
    </Confirm>
  );
  return (
    <>
      {app.read_only && <ReadOnly noun="app" />}
      <Card title="Behaviour" actions={!app.read_only && remove}>
        <Form {...form} fields={BEHAVIOUR} locked={app.read_only} />
      </Card>
      <Card title="Limits">
        {!isOperator() && <Notice>Only the operator can change these.</Notice>}
        <Form {...form} fields={[...owner, ...LIMITS]} locked={app.read_only || !isOperator()} />
      </Card>
    </>
  );
}
