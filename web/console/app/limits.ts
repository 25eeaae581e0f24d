// An app's limits, and what its plan makes of them.
import { path, useResource } from "../api";
import type { Account, App, Plan } from "../types";
import { type Field, spelled } from "../values";

export const APP_LIMITS: Field[] = [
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
];

export function usePlan(account: string | null): Plan | undefined {
  const owner = useResource<Account>(account && path`accounts/${account}`).data;
  return useResource<Plan>(owner?.plan ? path`plans/${owner.plan}` : null).data;
}

/** Where the plan has a limit of the same name, the field says so. */
export function underPlan(fields: Field[], app: App, plan?: Plan): Field[] {
  return fields.map((field) => {
    const [limit, inEffect] = [
      (plan as Record<string, unknown> | undefined)?.[field.name],
      app.in_effect[field.name],
    ];
    if (limit == null) return field;
    const allowed = spelled(field, limit);
    const effect = inEffect == null ? `allows ${allowed}` : `makes this ${spelled(field, inEffect)}`;
    const hint = `The ${plan!.name} plan ${effect}.`;
    return { ...field, placeholder: `The plan's ${allowed}`, hint };
  });
}
