// The shapes of /api/v1. Null stands for a figure that cannot be had.

export type Values = Record<string, unknown>;
export type Counts = Record<string, number>;

export type Session = { account: string | null; csrf: string; version: string };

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
  webhooks: Values[];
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
};

export type Plan = {
  name: string;
  max_apps: number | null;
  max_connections: number | null;
  messages_per_day: number | null;
  publish_rate: string | null;
  read_only: boolean;
};

export type Figures = { connections: number; channels: number; messages: number | null };
export type Activity = { totals: Figures; apps: Record<string, Figures | undefined> };
export type Chart = { step: number; times: number[] } & Record<keyof Figures, (number | null)[]>;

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
  amounts: { messages: number; peak_connections: number };
};
