// How each kind of field is drawn.
import type { ComponentChildren as Children } from "preact";
import { useId } from "preact/hooks";
import { visible } from "./format";
import type { Values } from "./types";
import { type Field, spelled } from "./values";

/** `errors` and `notes` are by a field's path, such as "channels[0].match". */
type Marks = { errors: Record<string, string>; notes: Record<string, Children> };
type Editor = { field: Field; path: string; marks: Marks; value: unknown; set(value: unknown): void };

export function Fields(props: {
  fields: Field[];
  values: Values;
  marks: Marks;
  prefix?: string;
  onEdit(name: string, value: unknown): void;
}) {
  return (
    <div class="fields">
      {props.fields.map((field) => {
        const Kind = field.rows ? Rows : field.group ? Group : field.kind === "several" ? Several : Single;
        return (
          <Kind
            key={field.name}
            field={field}
            path={(props.prefix ?? "") + field.name}
            marks={props.marks}
            value={props.values[field.name]}
            set={(to) => props.onEdit(field.name, to)}
          />
        );
      })}
    </div>
  );
}

function Remarks({ id, field, path, marks }: Pick<Editor, "field" | "path" | "marks"> & { id?: string }) {
  return (
    <div class="remarks" id={id}>
      {marks.errors[path] && (
        <small class="error" role="alert">
          {marks.errors[path]}
        </small>
      )}
      {marks.notes[path]}
      {field.hint && <small>{field.hint}</small>}
    </div>
  );
}

function Single({ field, path, marks, value, set }: Editor) {
  const id = useId();
  const shared = {
    id,
    disabled: field.locked,
    required: field.required,
    "aria-describedby": `${id}-remarks`,
    "aria-invalid": path in marks.errors,
  };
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
            <option value={option}>{option ? visible(option) : "—"}</option>
          ))}
        </select>
      ) : field.kind === "code" || field.kind === "pairs" ? (
        <textarea {...text} rows={field.kind === "code" ? 4 : 2} spellcheck={false} />
      ) : field.kind === "password" ? (
        <input {...typed} type="password" />
      ) : field.kind === "date" ? (
        <input {...typed} type="date" max="9999-12-31" />
      ) : (
        <input {...typed} placeholder={field.placeholder} type="text" spellcheck={false} />
      )}
      <Remarks id={`${id}-remarks`} field={field} path={path} marks={marks} />
    </div>
  );
}

function Several({ field, path, marks, value, set }: Editor) {
  const chosen = (value ?? []) as string[];
  const toggle = (option: string) => set(field.options?.filter((o) => chosen.includes(o) !== (o === option)));
  return (
    <fieldset class="field several">
      <legend>{field.label}</legend>
      {field.options?.map((option) => (
        <label>
          <input
            type="checkbox"
            checked={chosen.includes(option)}
            aria-invalid={path in marks.errors}
            onChange={() => toggle(option)}
          />{" "}
          {option}
        </label>
      ))}
      <Remarks field={field} path={path} marks={marks} />
    </fieldset>
  );
}

// Inside a table, a default is asked for by leaving the setting out.
const edited = (table: Values, name: string, to: unknown) => ({ ...table, [name]: to ?? undefined });

function Group({ field, path, marks, value, set }: Editor) {
  const table = (value ?? {}) as Values;
  return (
    <fieldset class="field group">
      <legend>{field.label}</legend>
      <Remarks field={field} path={path} marks={marks} />
      <Fields
        fields={field.group!}
        values={table}
        marks={marks}
        prefix={`${path}.`}
        onEdit={(name, to) => set(edited(table, name, to))}
      />
    </fieldset>
  );
}

function Rows({ field, path, marks, value, set }: Editor) {
  const { noun, fields, blank, ordered } = field.rows!;
  const rows = (value ?? []) as Values[];
  return (
    <fieldset class="field rows">
      <legend>{field.label}</legend>
      <Remarks field={field} path={path} marks={marks} />
      {rows.map((row, index) => (
        <div class="row">
          <Fields
            fields={fields}
            values={row}
            marks={marks}
            prefix={`${path}[${index}].`}
            onEdit={(name, to) => set(rows.with(index, edited(row, name, to)))}
          />
          <div class="filters">
            <button type="button" onClick={() => set(rows.toSpliced(index, 1))}>
              Remove {noun}
            </button>
            {ordered && index > 0 && (
              <button type="button" onClick={() => set(rows.toSpliced(index - 1, 2, row, rows[index - 1]))}>
                Move up
              </button>
            )}
          </div>
        </div>
      ))}
      <button type="button" onClick={() => set([...rows, blank])}>
        Add {noun}
      </button>
    </fieldset>
  );
}
