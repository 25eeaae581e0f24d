// Between a setting's value and the text in its field. The server mends and checks values; this catches only
// what it cannot tell from a script's meaning, such as a number without a unit.
import type { Problem } from "./api";
import { asText, words } from "./format";
import type { Values } from "./types";

export type Field = {
  name: string;
  label: string;
  kind?: Kind;
  hint?: string;
  placeholder?: string;
  options?: string[]; // For "select", where "" is no value, and for "several".
  // A list of tables, known by their first field.
  rows?: { noun: string; fields: Field[]; blank: Values; ordered?: boolean };
  group?: Field[]; // One table.
  required?: boolean;
  locked?: boolean;
  autocomplete?: string;
};
type Kind = "password" | "date" | "code" | "flag" | "list" | "pairs" | "size" | "time" | "select" | "several";

const UNITS: Record<string, Record<string, number>> = {
  size: { GB: 2 ** 30, MB: 2 ** 20, KB: 2 ** 10, B: 1 },
  time: { d: 86400, h: 3600, min: 60, s: 1, ms: 0.001 },
};
const EXAMPLES: Record<string, string[]> = { size: ["KB", "MB"], time: ["seconds", "days"] };

export const same = (a: unknown, b: unknown) => JSON.stringify(a ?? null) === JSON.stringify(b ?? null);

export function spelled(field: Pick<Field, "kind">, value: unknown): string {
  if (Array.isArray(value)) return value.map(asText).join(", ");
  if (field.kind === "pairs" && value && typeof value === "object")
    return Object.entries(value)
      .map((pair) => pair.join(" = "))
      .join("\n");
  if (typeof value === "number" && value > 0) {
    const unit = Object.entries(UNITS[field.kind ?? ""] ?? {}).find(([, size]) =>
      Number.isInteger(value / size),
    );
    if (unit) return `${value / unit[1]}${unit[0]}`;
  }
  return asText(value);
}

export type Reading = { values: Values; problems: Problem[]; questions: string[] };

/** What to send for `edits`. Text that is as `saved` has it passes untouched. */
export function read(fields: Field[], edits: Values, saved: Values): Reading {
  const reading: Reading = { values: {}, problems: [], questions: [] };
  const table = (fields: Field[], values: Values, known: Values[], prefix: string): Values => {
    const result = { ...values };
    for (const field of fields.filter(({ name }) => values[name] != null)) {
      const [value, path] = [values[field.name], prefix + field.name];
      const held = known.flatMap((each) => each[field.name] ?? []) as Values[];
      if (field.rows)
        result[field.name] = (value as Values[]).map((row, at) =>
          table(field.rows!.fields, row, held, `${path}[${at}].`),
        );
      else if (field.group) result[field.name] = table(field.group, value as Values, held, `${path}.`);
      else if (typeof value === "string" && !known.some((each) => each[field.name] === value))
        try {
          result[field.name] = readText(field, value, reading.questions);
        } catch (error) {
          reading.problems.push({ path, text: (error as Error).message });
        }
    }
    return result;
  };
  reading.values = table(fields, edits, [saved], "");
  return reading;
}

function readText(
  { kind, label, required, autocomplete }: Field,
  typed: string,
  questions: string[],
): unknown {
  if (autocomplete === "username") return typed; // Release 0.1.0 took names with spaces at their ends.
  if (kind === "password" || kind === "code" || kind === "select") return typed;
  const text = typed.trim();
  if (!text) throw new Error(`has only spaces${required ? "" : "; write a value, or leave it empty"}`);
  if (kind && kind in UNITS && /^[\d.,\s]+$/.test(text) && Number(text) !== 0)
    throw new Error(`needs a unit, such as ${EXAMPLES[kind].map((unit) => `${text} ${unit}`).join(" or ")}`);
  if (kind === "list") return text.replaceAll(/,\s*/g, ", ");
  if (kind === "pairs") return readPairs(text);
  if (kind === "date" && text.startsWith("00")) {
    questions.push(`${label} is in the year ${Number(text.slice(0, 4))}. Do you mean 20${text.slice(2)}?`);
    return `20${text.slice(2)}`;
  }
  return text;
}

function readPairs(text: string): Values {
  const pairs = new Map<string, string>();
  for (const line of text.split("\n").filter((line) => line.trim())) {
    const [, key, value] = line.trim().match(/^([^=]+?)\s*=\s*(.+)$/) ?? [];
    if (!key) throw new Error(`expected KEY = VALUE on each line, got "${line}"`);
    if (pairs.has(key)) throw new Error(`has "${key}" twice`);
    pairs.set(key, value);
  }
  return Object.fromEntries(pairs);
}

/** Each problem in the form's own words, under the path of the field that it is about, or else under "". */
export function place(problems: Problem[], fields: Field[]): Record<string, string> {
  const placed: Record<string, string> = {};
  for (const { path, text } of problems) {
    let [at, label, within] = ["", words(path), fields];
    let walked = "";
    for (const step of path.split(".")) {
      const field = within.find(({ name }) => name === step.split("[")[0]);
      if (!field) break;
      [at, label, within] = [walked + field.name, field.label, field.rows?.fields ?? field.group ?? []];
      walked += `${step}.`;
    }
    const plain = withLabels(text, fields).replace(/a valid integer.*?(?=, got '|$)/, "a whole number");
    placed[at] = [placed[at], label ? `${label}: ${plain}` : plain].filter(Boolean).join("\n");
  }
  return placed;
}

function withLabels(text: string, fields: Field[]): string {
  return text.replace(/(?<!['"])\b[a-z]+(_[a-z]+)+\b/g, (name) => {
    const field = fields.find((each) => each.name === name);
    return field ? `“${field.label}”` : name;
  });
}
