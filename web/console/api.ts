// Calls to the REST API, and hooks that keep a page in step with it.
import { useCallback, useEffect, useState } from "preact/hooks";
import type { Session } from "./types";

const TIMEOUT_MS = 10_000;
const RETRY_MS = 2000;
const REPEAT_MS = 600_000;

export type Problem = { path: string; text: string };

export class ApiError extends Error {
  /** `status` is 0 when the console itself could not be reached. `reason` is the API's `cause`. */
  constructor(
    message: string,
    readonly status: number,
    readonly reason = "",
    readonly problems: Problem[] = [],
  ) {
    super(message);
  }
}

/** What the server should check before it makes a change. */
export type Checks = { askFirst?: boolean; version?: string | null };

/** What the whole page should know. main.tsx listens. */
export const line = {
  session: null as Session | null,
  onReachable: (_reachable: boolean) => {},
  onSignedOut: () => {},
};

export const isOperator = () => line.session?.account === null;

/** Browsers resolve "." and ".." in a path. The API takes a zero-width space off the end of a name. */
const PADDING = "\u200b";
export const unpadded = (segment: string) => segment.replace(/\u200b$/, "");

/** path`apps/${id}` escapes each value. */
export function path(parts: TemplateStringsArray, ...values: (string | number)[]): string {
  const padded = values.map((value, at) =>
    parts[at].endsWith("/") && /^\.\.?$/.test(`${value}`) ? value + PADDING : value,
  );
  return String.raw(
    { raw: parts },
    ...padded.map((value) => encodeURIComponent(`${value}`.replace(/\p{Cs}/gu, "\ufffd"))),
  );
}

/** Writes that may have been made although no answer came. Sent again, each has the same Idempotency-Key. */
const unanswered = new Map<string, string>();

function keyFor(request: string): string {
  if (!unanswered.has(request)) {
    const key = crypto.getRandomValues(new Uint32Array(4)).join("-");
    unanswered.set(request, key);
    setTimeout(() => unanswered.get(request) === key && unanswered.delete(request), REPEAT_MS);
  }
  return unanswered.get(request)!;
}

export async function exchange<T>(method: string, url: string, values?: unknown, checks: Checks = {}) {
  const [body, headers] = [JSON.stringify(values), new Headers()];
  const request = `${line.session?.csrf} ${method} ${url} ${body}`;
  if (method !== "GET") {
    headers.set("Content-Type", "application/json");
    headers.set("X-CSRF-Token", line.session?.csrf ?? "");
    headers.set("Idempotency-Key", keyFor(request));
    if (checks.askFirst) headers.set("Keepwire-Ask-First", "true");
    if (checks.version) headers.set("If-Match", checks.version);
  }
  let response: Response, answer;
  try {
    // Relative, so that a proxy may serve the console under any path.
    response = await fetch(`api/v1/${url}`, {
      method,
      headers,
      body,
      signal: AbortSignal.timeout(TIMEOUT_MS),
    });
    answer = response.status === 204 ? undefined : await response.json();
  } catch {
    line.onReachable(false);
    throw new ApiError("the server cannot be reached", 0);
  }
  line.onReachable(true);
  if (response.status < 500 && !response.headers.has("Retry-After")) unanswered.delete(request);
  if (response.ok) return { answer: answer as T, version: response.headers.get("ETag") };
  if (answer.cause === "unauthenticated") line.onSignedOut();
  throw new ApiError(answer.error, response.status, answer.cause, answer.problems);
}

export async function call<T = void>(
  method: string,
  url: string,
  body?: unknown,
  checks?: Checks,
): Promise<T> {
  return (await exchange<T>(method, url, body, checks)).answer;
}

const refreshers = new Set<() => void>();
export const refreshAll = () => refreshers.forEach((refresh) => refresh());
document.addEventListener("visibilitychange", refreshAll);

const learners = new Set<(url: string, data: unknown) => void>();
/** Shows what is known to be at `url`, without waiting for the next reading. */
export const learn = (url: string, data: unknown) => learners.forEach((learner) => learner(url, data));

/** Makes a change, then has everything on the page read again. */
export async function change<T = void>(
  method: string,
  url: string,
  body?: unknown,
  checks?: Checks,
): Promise<T> {
  const answer = await call<T>(method, url, body, checks);
  if (method === "PATCH") learn(url, answer);
  refreshAll();
  return answer;
}

export type Polled<T> = { data?: T; error?: ApiError };

/** Reads `url` again and again while the page is visible. After a failure the last data stays. */
export function useResource<T>(url: string | null, everyMs = 15_000): Polled<T> {
  const [state, setState] = useState<Polled<T> & { url?: string }>({});
  useEffect(() => {
    if (url === null) return;
    let timer = 0;
    let latest = 0;
    const read = async () => {
      clearTimeout(timer);
      if (document.hidden && latest) return;
      const turn = ++latest;
      const outcome: Polled<T> = await call<T>("GET", url).then(
        (data) => ({ data }),
        (error) => ({ error }),
      );
      if (turn !== latest) return;
      const stale = outcome.error?.status !== 404;
      setState((before) => ({
        url,
        data: stale && before.url === url ? before.data : undefined,
        ...outcome,
      }));
      timer = setTimeout(read, outcome.error ? RETRY_MS : everyMs);
    };
    const learner = (at: string, data: unknown) => at === url && setState({ url, data: data as T });
    refreshers.add(read);
    learners.add(learner);
    read();
    return () => {
      latest++;
      clearTimeout(timer);
      refreshers.delete(read);
      learners.delete(learner);
    };
  }, [url, everyMs]);
  return state.url === url ? state : {};
}

/** For figures of the moment, where an old value would mislead. */
export function useLive<T>(url: string | null, everyMs = 2000): Polled<T> {
  const { data, error } = useResource<T>(url, everyMs);
  return error ? { error } : { data };
}

/** Runs what a button or form does, and keeps how it went. */
export function useAction() {
  const [state, setState] = useState<{ busy?: boolean; done?: boolean; error?: Error }>({});
  const run = useCallback(async (action: () => unknown) => {
    setState({ busy: true });
    try {
      await action();
      setState({ done: true });
    } catch (error) {
      setState({ error: error as Error });
    }
  }, []);
  return { ...state, run };
}
