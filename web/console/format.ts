export const UNKNOWN = "–";

const plain = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
const short = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

type Maybe = number | null | undefined;

export const count = (value: Maybe) => (value == null ? UNKNOWN : plain.format(value));
export const compact = (value: Maybe) => (value == null ? UNKNOWN : short.format(value));
export const percent = (ratio: Maybe) => (ratio == null ? UNKNOWN : `${Math.round(ratio * 100)}%`);
export const plural = (value: number, noun: string) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

export function bytes(value: number): string {
  const power = Math.min(Math.floor(Math.log2(Math.max(value, 1)) / 10), 4);
  return `${plain.format(value / 1024 ** power)} ${["B", "KB", "MB", "GB", "TB"][power]}`;
}

export const clock = (seconds: number) =>
  new Date(seconds * 1000).toLocaleTimeString([], { hourCycle: "h23" });

export const moment = (seconds: number) =>
  new Date(seconds * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short", hourCycle: "h23" });

export const instant = (seconds: number) =>
  new Date(seconds * 1000).toLocaleString([], { dateStyle: "short", timeStyle: "medium", hourCycle: "h23" });

export const utcMoment = (iso: string) => `${iso.slice(0, 10)} at ${iso.slice(11, 16)} UTC`;

export function ago(seconds: number): string {
  const past = Date.now() / 1000 - seconds;
  if (past < 60) return "just now";
  if (past < 3600) return `${Math.floor(past / 60)} min ago`;
  return past < 86400 ? `${Math.floor(past / 3600)} h ago` : `${plural(Math.floor(past / 86400), "day")} ago`;
}

export const sentence = (text: string) => text.charAt(0).toUpperCase() + text.slice(1);
export const words = (name: string) => sentence(name.replaceAll("_", " ").replace(/\bapi\b/, "API"));
export const utcDay = (daysAgo = 0) => new Date(Date.now() - daysAgo * 86_400_000).toISOString().slice(0, 10);
/** Release 0.1.0 took names with spaces at their ends, and names of only spaces. */
export const visible = (name: string) =>
  name === name.trim() ? name : `“${name.replaceAll(" ", "\u00a0")}”`;
export const asText = (value: unknown) =>
  value == null ? "" : typeof value === "string" ? value : JSON.stringify(value);
