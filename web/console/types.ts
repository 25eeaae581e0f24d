// The shapes of /api/v1. Null stands for a figure that cannot be had.

export type Values = Record<string, unknown>;
export type Counts = Record<string, number>;

export type Session = { account: string | null; csrf: string; version: string; console_url: string | null };

export type AppSummary = {
  id: string;
  key: string;
  name: string | null;
  account: string | null;
  enabled: boolean;
  read_only: boolean;
};
export type App = AppSummary & {
  secret: string;
  previous_secret_until: string | null;
  max_connections: number | null;
  subscription_count: boolean;
  trace_payloads: boolean;
  webhooks: { events: string[] }[];
  in_effect: Values;
  drop_metrics: string[];
  drop_attributes: string[];
  token_names: Record<string, string>;
};

export type Account = {
  name: string;
  plan: string | null;
  expires: string | null;
  suspended: boolean;
  state: "active" | "grace" | "expired" | "suspended";
  read_only: boolean;
  contact: string | null;
  metadata: Record<string, string>;
  grace_ends: string | null;
  billing_url: string | null;
  usage: { apps: number; connections: number | null; today: Counts; quotas: Quota[] } | null;
};
export type Quota = { name: string; used: number; limit: number; app: string | null };

export type Plan = {
  name: string;
  max_apps: number | null;
  max_connections: number | null;
  messages_per_day: number | null;
  max_history: number | null;
  publish_rate: string | null;
  read_only: boolean;
};

export type Figures = { connections: number; channels: number; messages: number | null };
export type Activity = { totals: Figures; apps: Record<string, Figures | undefined> };
type Series = Record<keyof Figures, (number | null)[]>;
export type Chart = Series & { step: number; times: number[]; peak_messages: number | null };

export type AppStats = {
  connections: number;
  occupancy: { channels: number };
  messages: number | null;
  counters: Counts;
  refusals: Counts;
  webhooks: Counts;
};

export type DayOfUsage = {
  day: string;
  app: string;
  amounts: { messages: number; peak_connections: number; [unit: string]: number };
};
