// The small parts that every page is made of.
import type { ComponentChildren as Children } from "preact";
import { useEffect, useId, useRef, useState } from "preact/hooks";
import { path, type Polled, useAction } from "./api";
import { count, sentence, UNKNOWN } from "./format";

export type Tone = "good" | "warn" | "bad" | "plain";

export function Heading({ title, note, children }: { title: string; note?: Children; children?: Children }) {
  useEffect(() => void (document.title = `${title} · keepwire`), [title]);
  return (
    <header class="heading">
      <h1>{title}</h1>
      {note}
      <div class="actions">{children}</div>
    </header>
  );
}

export function Card({
  title,
  actions,
  children,
}: {
  title: string;
  actions?: Children;
  children: Children;
}) {
  const id = useId();
  return (
    <section class="card" aria-labelledby={id}>
      <header>
        <h2 id={id}>{title}</h2>
        <div class="actions">{actions}</div>
      </header>
      {children}
    </section>
  );
}

export const Badge = ({ tone = "plain", children }: { tone?: Tone; children: Children }) => (
  <span class={`badge ${tone}`}>{children}</span>
);

export const Notice = ({ tone = "plain", children }: { tone?: Tone; children: Children }) => (
  <p class={`notice ${tone}`} role={tone === "bad" ? "alert" : "status"}>
    {children}
  </p>
);

export const Failure = ({ error }: { error?: Error }) =>
  error ? <Notice tone="bad">{sentence(error.message)}</Notice> : null;

export const ReadOnly = ({ noun }: { noun: string }) => (
  <Notice>This {noun} comes from the settings file or variables, and can only be changed there.</Notice>
);

export function Loaded<T>({ from, children }: { from: Polled<T>; children: (data: T) => Children }) {
  if (from.data !== undefined) return <>{children(from.data)}</>;
  return <p class="empty">{from.error ? `Not available: ${from.error.message}.` : "Loading…"}</p>;
}

/** `kind` is a class: "number" aligns right, "wide" is left out on a phone, and "line" gets a line there if `stacked`. */
export type Column<T> = [heading: string, cell: (row: T) => Children, kind?: string];

const PAGE = 50;

export function Table<T>(props: {
  rows: T[];
  columns: Column<T>[];
  empty: string;
  id?: (row: T) => unknown;
  all?: boolean; // For rows that are a page already.
  stacked?: boolean; // On a phone, a row's cells wrap.
}) {
  const { rows, columns, empty, id } = props;
  const [shown, setShown] = useState(props.all ? Infinity : PAGE);
  if (!rows.length) return <p class="empty">{empty}</p>;
  return (
    <div class={props.stacked ? "table stacked" : "table"}>
      <table>
        <thead>
          <tr>
            {columns.map(([heading, , kind]) => (
              <th scope="col" class={kind}>
                {heading}
              </th>
            ))}
          </tr>
        </thead>
        <tbody>
          {rows.slice(0, shown).map((row, index) => (
            <tr key={id ? id(row) : index}>
              {columns.map(([, cell, kind]) => (
                <td class={kind}>{cell(row)}</td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
      {rows.length > shown && (
        <button class="more" onClick={() => setShown(shown + 4 * PAGE)}>
          Show more ({count(rows.length - shown)} left)
        </button>
      )}
    </div>
  );
}

export function Search({
  label,
  value,
  onInput,
}: {
  label: string;
  value: string;
  onInput(text: string): void;
}) {
  return (
    <input
      type="search"
      aria-label={label}
      placeholder={label}
      value={value}
      onInput={(event) => onInput(event.currentTarget.value)}
    />
  );
}

/** Puts what is typed into the page's address, after `at`. */
export function LookUp({ label, at, value }: { label: string; at: string; value: string }) {
  const [typed, setTyped] = useState(value);
  useEffect(() => setTyped(value), [value]);
  const go = (event: Event) => (event.preventDefault(), (location.hash = `#/${at}` + path`/${typed.trim()}`));
  return (
    <form class="actions" role="search" onSubmit={go}>
      <Search label={label} value={typed} onInput={setTyped} />
      <button>Show</button>
    </form>
  );
}

/** Where the page that is shown starts. It is the first again when `subject` changes. */
export function usePages<T>(subject?: string) {
  const [state, setState] = useState({ subject, starts: [] as T[] });
  const starts = state.subject === subject ? state.starts : [];
  const paging = (next: T | null | undefined, back: string, on: string) =>
    (starts.length > 0 || next != null) && (
      <>
        <button disabled={!starts.length} onClick={() => setState({ subject, starts: starts.slice(0, -1) })}>
          {back}
        </button>
        <button disabled={next == null} onClick={() => setState({ subject, starts: [...starts, next!] })}>
          {on}
        </button>
      </>
    );
  return { start: starts.at(-1), paging };
}

/** `length` is that of the whole, in characters, of which `text` may be only the start. */
export function Payload({ text, length = 0 }: { text: string; length?: number }) {
  const shown = [...text].length;
  return (
    <>
      <code class="payload">{length > shown ? `${text}…` : text}</code>
      {length > shown && <Badge tone="warn">{`Cut: ${count(shown)} of ${count(length)} characters`}</Badge>}
    </>
  );
}

export const contains = (wanted: string, ...texts: (string | null | undefined)[]) =>
  texts.some((text) => text?.toLowerCase().includes(wanted.trim().toLowerCase()));

export function Choice<T extends string>(props: {
  label: string;
  options: T[];
  value: T;
  onPick(to: T): void;
}) {
  return (
    <div class="choice" role="group" aria-label={props.label}>
      {props.options.map((option) => (
        <button aria-pressed={option === props.value} onClick={() => props.onPick(option)}>
          {option}
        </button>
      ))}
    </div>
  );
}

export const Bar = ({ share, tone }: { share: number; tone: Tone }) => (
  <div class={`bar ${tone}`}>
    <i style={{ width: `${Math.min(share, 1) * 100}%` }} />
  </div>
);

export function Meter(props: {
  label: string;
  used?: number;
  limit?: number | null;
  format?(value: number): string;
  /** For what is full in ordinary use, such as a cache. */
  calm?: boolean;
}) {
  const { label, used, limit, format = count, calm } = props;
  const share = used === undefined || limit == null ? 0 : limit ? used / limit : 1;
  return (
    <div class="meter">
      <span>{label}</span>
      <span>
        <b>{used === undefined ? UNKNOWN : format(used)}</b> {limit != null && `of ${format(limit)}`}
      </span>
      {limit != null && (
        <Bar share={share} tone={calm || share < 0.8 ? "good" : share < 1 ? "warn" : "bad"} />
      )}
    </div>
  );
}

export function Copy({ text, what }: { text: string; what: string }) {
  const [label, setLabel] = useState("Copy");
  const copy = async () => {
    try {
      await navigator.clipboard.writeText(text);
      setLabel("Copied");
      setTimeout(() => setLabel("Copy"), 1500);
    } catch {
      prompt(`Copy the ${what} from here`, text); // Browsers offer no clipboard to a page on plain HTTP.
    }
  };
  return (
    <button type="button" aria-label={`Copy the ${what}`} onClick={copy}>
      {label}
    </button>
  );
}

/** A button that opens a modal dialog. The browser traps the focus, and closes it on Escape. */
export function Dialog(props: {
  label: string;
  title?: string;
  kind?: string;
  children: (close: () => void) => Children;
}) {
  const [open, setOpen] = useState(false);
  const dialog = useRef<HTMLDialogElement>(null);
  const id = useId();
  const close = () => dialog.current?.close();
  useEffect(() => void (open && dialog.current?.showModal()), [open]);
  return (
    <>
      <button class={props.kind} onClick={() => setOpen(true)}>
        {props.label}
      </button>
      {open && (
        <dialog ref={dialog} aria-labelledby={id} onClose={() => setOpen(false)}>
          <h2 id={id}>{props.title ?? props.label}</h2>
          {props.children(close)}
        </dialog>
      )}
    </>
  );
}

export function Confirm(props: { label: string; action(): Promise<unknown>; children: Children }) {
  const { busy, error, run } = useAction();
  return (
    <Dialog label={props.label} kind="danger">
      {(close) => (
        <>
          <p>{props.children}</p>
          <Failure error={error} />
          <div class="buttons">
            <button onClick={close}>Cancel</button>
            <button class="danger" disabled={busy} onClick={() => run(() => props.action().then(close))}>
              {props.label}
            </button>
          </div>
        </>
      )}
    </Dialog>
  );
}
