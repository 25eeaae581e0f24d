// Edits that are not saved yet. Each remembers the value that it was made on, so none can undo a newer change.
import { useEffect, useId, useReducer } from "preact/hooks";
import type { Values } from "./types";
import { type Field, same, spelled } from "./values";

export type Draft = Record<string, { value: unknown; base: unknown }>;

const drafts = new Map<string, Draft>();
const watchers = new Set<() => void>();
const LASTING = "kept:";

export const forgetDrafts = () => drafts.clear();
addEventListener("beforeunload", (event) => {
  if ([...drafts.keys()].some((key) => key.startsWith(LASTING))) event.preventDefault();
});

/** One with a `name` outlasts its form, as when another tab is opened. */
export function useDraft(name?: string): [Draft, (update: (before: Draft) => Draft) => void] {
  const own = useId();
  const key = name ? LASTING + name : own;
  const [, redraw] = useReducer<number, void>((times) => times + 1, 0);
  useEffect(() => {
    watchers.add(redraw);
    return () => void (watchers.delete(redraw), name || drafts.delete(key));
  }, [key]);
  const update = (change: (before: Draft) => Draft) => {
    const draft = change(drafts.get(key) ?? {});
    Object.keys(draft).length ? drafts.set(key, draft) : drafts.delete(key);
    watchers.forEach((watcher) => watcher());
  };
  return [drafts.get(key) ?? {}, update];
}

/** The edits that still hold on top of `saved`, and those that a change from elsewhere has overtaken. */
export function reconcile(
  draft: Draft,
  saved: Values,
  fields: Field[],
): { edits: Values; overtaken: Values } {
  const [edits, overtaken]: Values[] = [{}, {}];
  for (const field of fields.filter(({ name }) => name in draft)) {
    const [{ value, base }, now] = [draft[field.name], saved[field.name]];
    const holding = same(base, now) ? value : field.rows && withAddedRows(field, base, value, now);
    if (holding !== undefined) edits[field.name] = holding;
    else if (spelled(field, value) !== spelled(field, now)) overtaken[field.name] = value;
  }
  return { edits, overtaken };
}

/** Rows that were only added can be added to the newer list as well. */
function withAddedRows(field: Field, ...lists: unknown[]): Values[] | undefined {
  const [base, mine, now] = lists.map((list) => (list ?? []) as Values[]);
  const [{ name }] = field.rows!.fields;
  const added = mine.slice(base.length);
  const isNew = (row: Values) => !now.some((each) => each[name] === row[name]);
  if (same(mine.slice(0, base.length), base) && added.every(isNew)) return [...now, ...added];
}
