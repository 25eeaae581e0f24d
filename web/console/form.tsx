// Forms described by a list of fields. The server checks the values, and its words are shown.
import { useId, useState } from "preact/hooks";
import { useAction } from "./api";
import { asText } from "./format";
import type { Values } from "./types";
import { Failure } from "./ui";

export type Field = {
  name: string;
  label: string;
  kind?: "password" | "date" | "code" | "flag" | "list" | "size" | "time" | "select" | "several" | "rows";
  hint?: string;
  placeholder?: string;
  options?: string[]; // For "select", where "" is no value, and for "several".
  rows?: { noun: string; fields: Field[]; blank: Values };
  required?: boolean;
  locked?: boolean;
  autocomplete?: string;
};

const UNITS: Record<string, Record<string, number>> = {
  size: { GB: 2 ** 30, MB: 2 ** 20, KB: 2 ** 10 },
  time: { d: 86400, h: 3600, min: 60, s: 1 },
};

function spelled(field: Field, value: unknown): string {
  if (Array.isArray(value)) return value.join(", ");
  if (typeof value === "number" && value > 0) {
    const unit = Object.entries(UNITS[field.kind ?? ""] ?? {}).find(([, size]) => value % size === 0);
    if (unit) return `${value / unit[1]}${unit[0]}`;
  }
  return asText(value);
}

/** Submits only what was edited, with null for what was emptied. */
export function Form(props: {
  fields: Field[];
  values?: Values;
  submit: string;
  onSubmit(edits: Values): Promise<unknown>;
  onCancel?(): void;
  done?: string;
  keep?: boolean; // Leaves the edits in place after a success.
  locked?: boolean;
}) {
  const [edits, setEdits] = useState<Values>({});
  const { busy, done, error, run } = useAction();
  const [touched, setTouched] = useState(false);
  const send = async () => {
    setTouched(false);
    await props.onSubmit(edits);
    if (!props.keep) setEdits({});
  };
  const submit = (event: Event) => {
    event.preventDefault();
    if (!busy) run(send);
  };
  return (
    <form onSubmit={submit}>
      <fieldset disabled={props.locked}>
        <Fields
          fields={props.fields}
          values={{ ...props.values, ...edits }}
          onEdit={(name, value) => (setTouched(true), setEdits((before) => ({ ...before, [name]: value })))}
        />
      </fieldset>
      <Failure error={error} />
      {!props.locked && (
        <div class="buttons">
          <span role="status">{done && !touched && props.done}</span>
          {props.onCancel && (
            <button type="button" onClick={props.onCancel}>
              Cancel
            </button>
          )}
          <button class="primary" aria-disabled={busy}>
            {props.submit}
          </button>
        </div>
      )}
    </form>
  );
}

function Fields(props: { fields: Field[]; values: Values; onEdit(name: string, value: unknown): void }) {
  return (
    <div class="fields">
      {props.fields.map((field) => {
        const Kind = field.rows ? Rows : field.kind === "several" ? Several : Single;
        return (
          <Kind field={field} value={props.values[field.name]} set={(to) => props.onEdit(field.name, to)} />
        );
      })}
    </div>
  );
}

type Editor = { field: Field; value: unknown; set(value: unknown): void };

function Single({ field, value, set }: Editor) {
  const id = useId();
  const shared = { id, disabled: field.locked, required: field.required, "aria-describedby": `${id}-hint` };
  const text = {
    ...shared,
    value: spelled(field, value),
    onInput: (event: Event) => set((event.currentTarget as HTMLInputElement).value || null),
  };
  const typed = { ...text, autocomplete: field.autocomplete ?? "off", autocapitalize: "off" as const };
  return (
    <div class={`field ${field.kind ?? ""}`}>
      <label for={id}>{field.label}</label>
      {field.kind === "flag" ? (
        <input {...shared} type="checkbox" checked={!!value} onChange={() => set(!value)} />
      ) : field.kind === "select" ? (
        <select {...text}>
          {field.options?.map((option) => (
            <option value={option}>{option || "—"}</option>
          ))}
        </select>
      ) : field.kind === "code" ? (
        <textarea {...text} rows={4} spellcheck={false} />
      ) : field.kind === "password" ? (
        <input {...typed} type="password" />
      ) : field.kind === "date" ? (
        <input {...typed} type="date" />
      ) : (
        <input {...typed} placeholder={field.placeholder} type="text" spellcheck={false} />
      )}
      <small id={`${id}-hint`}>{field.hint}</small>
    </div>
  );
}

function Several({ field, value, set }: Editor) {
  const chosen = (value ?? []) as string[];
  const toggle = (option: string) => set(field.options?.filter((o) => chosen.includes(o) !== (o === option)));
  return (
    <fieldset class="field several">
      <legend>{field.label}</legend>
      {field.options?.map((option) => (
        <label>
          <input type="checkbox" checked={chosen.includes(option)} onChange={() => toggle(option)} /> {option}
        </label>
      ))}
    </fieldset>
  );
}

function Rows({ field, value, set }: Editor) {
  const { noun, fields, blank } = field.rows!;
  const rows = (value ?? []) as Values[];
  // Inside a row, a default is asked for by leaving the setting out.
  const edit = (index: number, name: string, to: unknown) =>
    set(rows.with(index, { ...rows[index], [name]: to ?? undefined }));
  return (
    <fieldset class="field rows">
      <legend>{field.label}</legend>
      <small>{field.hint}</small>
      {rows.map((row, index) => (
        <div class="row">
          <Fields fields={fields} values={row} onEdit={(name, to) => edit(index, name, to)} />
          <button type="button" onClick={() => set(rows.toSpliced(index, 1))}>
            Remove {noun}
          </button>
        </div>
      ))}
      <button type="button" onClick={() => set([...rows, blank])}>
        Add {noun}
      </button>
    </fieldset>
  );
}
