// Calls to the REST API, and hooks that keep a page in step with it.
import { useCallback, useEffect, useState } from "preact/hooks";
import type { Session } from "./types";

const TIMEOUT_MS = 10_000;
const RETRY_MS = 2000;

export class ApiError extends Error {
  /** `status` is 0 when the console itself could not be reached. */
  constructor(
    message: string,
    readonly status: number,
  ) {
    super(message);
  }
}

/** What the whole page should know. main.tsx listens. */
export const line = {
  session: null as Session | null,
  onReachable: (_reachable: boolean) => {},
  onSignedOut: () => {},
};

export const isOperator = () => line.session?.account === null;

/** path`apps/${id}` escapes each value. */
export function path(parts: TemplateStringsArray, ...values: (string | number)[]): string {
  return String.raw({ raw: parts }, ...values.map(encodeURIComponent));
}

export async function call<T = void>(method: string, url: string, body?: unknown): Promise<T> {
  let response: Response, answer;
  try {
    // Relative, so that a proxy may serve the console under any path.
    response = await fetch(`api/v1/${url}`, {
      method,
      headers: { "Content-Type": "application/json", "X-CSRF-Token": line.session?.csrf ?? "" },
      body: JSON.stringify(body),
      signal: AbortSignal.timeout(TIMEOUT_MS),
    });
    answer = response.status === 204 ? undefined : await response.json();
  } catch {
    line.onReachable(false);
    throw new ApiError("the server cannot be reached", 0);
  }
  line.onReachable(true);
  if (response.ok) return answer;
  if (answer.cause === "unauthenticated") line.onSignedOut();
  throw new ApiError(answer.error, response.status);
}

const refreshers = new Set<() => void>();
export const refreshAll = () => refreshers.forEach((refresh) => refresh());
document.addEventListener("visibilitychange", refreshAll);

/** Makes a change, then has everything on the page read again. */
export async function change<T = void>(method: string, url: string, body?: unknown): Promise<T> {
  const answer = await call<T>(method, url, body);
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
    refreshers.add(read);
    read();
    return () => {
      latest++;
      clearTimeout(timer);
      refreshers.delete(read);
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
