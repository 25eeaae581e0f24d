// Forms described by a list of fields. Every form puts an error at its field, and asks before it does harm.
import type { ComponentChildren as Children } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import { ApiError, type Checks } from "./api";
import { type Draft, reconcile, useDraft } from "./drafts";
import { Fields } from "./fields";
import { sentence } from "./format";
import type { Values } from "./types";
import { Notice } from "./ui";
import { type Field, place, read, same } from "./values";

export type { Field };

/** Which questions have been answered with yes: the form's own, and then the server's. */
type Agreed = "nothing" | "reading" | "consequences";
type Progress = {
  sending?: Values; // The saved values as they were then. A poll may see the change before its answer comes.
  done?: boolean;
  errors?: Record<string, string>;
  question?: { lines: string[]; yes: Agreed };
};

export type FormProps = {
  fields: Field[];
  values?: Values;
  submit: string;
  /** Pass `checks` on to the API. With `draft`, resolve to the saved values. */
  onSubmit(edits: Values, checks: Checks): Promise<unknown>;
  onCancel?(): void;
  done?: string;
  keep?: boolean; // Leaves the edits in place after a success.
  draft?: string; // A name under which the edits outlast the form.
  locked?: boolean;
  outcome?(values: Values): Children; // What submitting would do.
};

/** Submits only what was edited, with null for what was emptied. */
export function Form(props: FormProps) {
  const { fields } = props;
  const form = useRef<HTMLFormElement>(null);
  const [draft, setDraft] = useDraft(props.draft);
  const [{ sending, done, errors = {}, question }, setProgress] = useState<Progress>({});
  const saved = sending ?? props.values ?? {};
  const { edits, overtaken } = reconcile(draft, saved, fields);
  const unsaved = !!props.draft && Object.keys(edits).length > 0;

  const edit = (name: string, value: unknown) => {
    setDraft((before) => {
      const { [name]: _, ...others } = before;
      return !sending && same(value, saved[name])
        ? others
        : { ...others, [name]: { value, base: saved[name] } };
    });
    setProgress((before) => ({ sending: before.sending, errors: without(before.errors ?? {}, name) }));
  };

  const send = async (agreed: Agreed) => {
    const { values, problems, questions } = read(fields, edits, saved);
    if (problems.length) return setProgress({ errors: place(problems, fields) });
    if (questions.length && agreed === "nothing")
      return setProgress({ question: { lines: questions, yes: "reading" } });
    setProgress({ sending: saved });
    try {
      const answer = await props.onSubmit(values, { askFirst: agreed !== "consequences" });
      if (!props.keep) setDraft((now) => editedSince(draft, now, props.draft ? (answer as Values) : saved));
      setProgress({ done: true });
    } catch (error) {
      setProgress(failed(error as Error, fields));
    }
  };

  const trouble = useRef<unknown>(null);
  useEffect(() => {
    if (trouble.current) form.current?.querySelector<HTMLElement>("[aria-invalid=true], .question")?.focus();
    if (!sending) trouble.current = null;
  });
  const submit = (agreed: Agreed) => (event: Event) => {
    event.preventDefault();
    trouble.current = true;
    if (!sending) send(agreed);
  };

  const notes = Object.entries(overtaken).map(([name, value]) => [
    name,
    <small class="overtaken" role="status">
      Changed elsewhere while you edited it. This is the newer value.{" "}
      <button type="button" onClick={() => edit(name, value)}>
        Use my edit
      </button>
    </small>,
  ]);
  return (
    <form ref={form} onSubmit={submit("nothing")}>
      <fieldset disabled={props.locked}>
        <Fields
          fields={fields}
          values={{ ...saved, ...edits }}
          marks={{ errors, notes: Object.fromEntries(notes) }}
          onEdit={edit}
        />
      </fieldset>
      {props.outcome?.({ ...saved, ...edits })}
      {errors[""] && <Notice tone="bad">{sentence(errors[""])}</Notice>}
      {question ? (
        <div class="question notice warn" role="alertdialog" aria-label="Before you go on" tabIndex={-1}>
          {question.lines.map((line) => (
            <p>{line}</p>
          ))}
          <div class="buttons">
            {/* "Go back" takes the place of the button that was pressed, in case that was a double click. */}
            <button type="button" class="danger" onClick={submit(question.yes)}>
              {question.yes === "reading" ? "Yes" : `${props.submit} anyway`}
            </button>
            <button type="button" onClick={() => setProgress({})}>
              Go back
            </button>
          </div>
        </div>
      ) : (
        !props.locked && (
          <div class="buttons">
            <span role="status" class={unsaved ? "unsaved" : ""}>
              {unsaved ? !sending && "Edited" : done && props.done}
            </span>
            {unsaved && (
              <button type="button" onClick={() => (setDraft(() => ({})), setProgress({}))}>
                Discard
              </button>
            )}
            {props.onCancel && (
              <button type="button" onClick={props.onCancel}>
                Cancel
              </button>
            )}
            <button class="primary" aria-disabled={!!sending}>
              {props.submit}
            </button>
          </div>
        )
      )}
    </form>
  );
}

function failed(error: Error, fields: Field[]): Progress {
  const problems = error instanceof ApiError ? error.problems : [];
  if (error instanceof ApiError && error.reason === "needs_consent")
    return { question: { lines: problems.map(({ text }) => text), yes: "consequences" } };
  return { errors: problems.length ? place(problems, fields) : { "": error.message } };
}

/** What was typed while `sent` was on its way is now an edit of the answer. */
function editedSince(sent: Draft, now: Draft, answer: Values): Draft {
  const later = Object.entries(now).filter(([name, edit]) => edit !== sent[name]);
  return Object.fromEntries(later.map(([name, { value }]) => [name, { value, base: answer[name] }]));
}

function without(errors: Record<string, string>, name: string): Record<string, string> {
  return Object.fromEntries(Object.entries(errors).filter(([path]) => path.split(/[.[]/)[0] !== name));
}
