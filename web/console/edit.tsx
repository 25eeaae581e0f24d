// Changing an app, an account or a plan without undoing what someone else has changed meanwhile.
import { ApiError, change, type Checks, exchange, learn, refreshAll } from "./api";
import { type Field, Form } from "./form";
import type { Values } from "./types";
import { same } from "./values";

const ATTEMPTS = 3;

/** Fails if an edited setting is no longer as in `seen`. Changes to other settings do not matter. */
export async function save(url: string, seen: Values, edits: Values, checks: Checks = {}): Promise<Values> {
  for (let attempt = 1; ; attempt++) {
    const { answer: now, version } = await exchange<Values>("GET", url);
    if (Object.keys(edits).some((name) => !same(now[name], seen[name]))) {
      learn(url, now);
      refreshAll();
      throw new Error(
        "this was changed elsewhere meanwhile, so nothing was saved. Look it over, and save again",
      );
    }
    try {
      return await change<Values>("PATCH", url, edits, { ...checks, version });
    } catch (error) {
      if (!(error instanceof ApiError && error.reason === "stale") || attempt === ATTEMPTS) throw error;
    }
  }
}

/** With `close` it is in a dialog. Otherwise its edits are kept while other pages are shown. */
export function Edit(props: {
  url: string;
  values: Values;
  fields: Field[];
  locked?: boolean;
  close?(): void;
}) {
  const { url, values, fields, locked, close } = props;
  return (
    <Form
      fields={fields}
      values={values}
      locked={locked}
      submit="Save"
      done="Saved"
      draft={close ? undefined : `${url} ${fields.at(-1)?.name}`}
      onCancel={close}
      onSubmit={async (edits, checks) => {
        const answer = Object.keys(edits).length ? await save(url, values, edits, checks) : values;
        close?.();
        return answer;
      }}
    />
  );
}
