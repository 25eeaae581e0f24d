// The frame of the page: who is signed in, where they are, and whether the server is there.
import { render } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import {
  type ApiError,
  call,
  isOperator,
  line,
  path,
  refreshAll,
  unpadded,
  useAction,
  useResource,
} from "./api";
import { AppPage } from "./app/page";
import { forgetDrafts } from "./drafts";
import { AccountPage, Accounts } from "./pages/accounts";
import { Load } from "./pages/load";
import { Log } from "./pages/log";
import { Overview } from "./pages/overview";
import { Plans } from "./pages/plans";
import { Invitation, SignIn } from "./pages/signin";
import { Tokens } from "./pages/tokens";
import "./style.css";
import type { Session } from "./types";
import { Badge, Heading, Notice } from "./ui";

function readRoute(): string[] {
  try {
    return location.hash.replace(/^#\/?/, "").split("/").map(decodeURIComponent).map(unpadded);
  } catch {
    return ["unknown"];
  }
}

function Console() {
  const [route, setRoute] = useState(readRoute);
  const [session, setSession] = useState<Session | null>(); // Undefined until the server has said.
  const [reachable, setReachable] = useState(true);
  const [problem, setProblem] = useState<ApiError>();
  const [linkProblem, setLinkProblem] = useState<ApiError>();
  line.session = session ?? null;
  line.onSignedOut = () => (session && forgetDrafts(), setSession(null));
  line.onReachable = (now) => {
    if (now && !reachable) setTimeout(refreshAll);
    setReachable(now);
  };

  const enter = async () => {
    const [page, secret] = readRoute();
    if (page === "link") {
      const error = await call("POST", "session/link", { secret }).then(
        () => undefined,
        (error: ApiError) => error,
      );
      setLinkProblem(error);
      // The link may be good, so it stays in the address until the server has judged it.
      if (error && (error.status === 0 || error.status >= 500 || error.reason === "busy")) return wait(error);
      history.replaceState(null, "", "#/");
      setRoute(readRoute());
    }
    await call<Session>("GET", "session").then(
      setSession,
      (error: ApiError) => error.status === 401 || wait(error),
    );
  };
  const wait = (error: ApiError) => void (setProblem(error), setTimeout(enter, 2000));

  useEffect(() => {
    enter();
    addEventListener("hashchange", () => (readRoute()[0] === "link" ? enter() : setRoute(readRoute())));
  }, []);

  if (route[0] === "invitation") return <Invitation account={route[1]} secret={route[2]} onDone={enter} />;
  if (session) return <Frame key={session.csrf} session={session} route={route} reachable={reachable} />;
  if (session === null)
    return <SignIn problem={linkProblem} onDone={() => (setLinkProblem(undefined), enter())} />;
  return <p class="empty">{problem ? `Waiting: ${problem.message}.` : "Loading…"}</p>;
}

function Frame({ session, route, reachable }: { session: Session; route: string[]; reachable: boolean }) {
  const main = useRef<HTMLElement>(null);
  const latest = useResource<Session>("session", 10_000).data;
  const [page, name] = route;
  const leaving = useAction();
  const arrived = useRef(false);
  useEffect(() => {
    if (arrived.current) (main.current?.focus({ preventScroll: true }), scrollTo(0, 0));
    arrived.current = true;
  }, [page, name]);
  useEffect(() => void (latest && latest.csrf !== session.csrf && location.reload()), [latest?.csrf]);

  const links = [
    ["", "Overview"],
    ...(isOperator()
      ? [
          ["load", "Load"],
          ["accounts", "Accounts"],
          ["plans", "Plans"],
        ]
      : [[path`accounts/${session.account!}`, "Account"]]),
    ["tokens", "Tokens"],
    ["log", "Log"],
  ];
  const section = page === "apps" ? "" : page;
  return (
    <>
      <header class="top">
        <a class="brand" href="#/">
          <img src="icon.svg" alt="" width="22" height="22" /> keepwire
        </a>
        <nav aria-label="Sections">
          {links.map(([to, label]) => (
            <a href={`#/${to}`} aria-current={to.split("/")[0] === section ? "page" : undefined}>
              {label}
            </a>
          ))}
        </nav>
        <div class="actions">
          <span role="status">
            <Badge tone={reachable ? "good" : "bad"}>{reachable ? "Live" : "Reconnecting…"}</Badge>
          </span>
          <span class="who wide">{session.account ?? "Operator"}</span>
          <button onClick={() => leaving.run(() => call("DELETE", "session").then(line.onSignedOut))}>
            Sign out
          </button>
        </div>
      </header>
      <main ref={main} tabIndex={-1} class="stack">
        {leaving.error && <Notice tone="bad">You are still signed in: {leaving.error.message}.</Notice>}
        {latest && latest.version !== session.version && (
          <Notice>
            The server now runs {latest.version}.{" "}
            <button onClick={() => location.reload()}>Reload the page</button>
          </Notice>
        )}
        <Page key={`${page}/${name}`} route={route} />
      </main>
    </>
  );
}

function Page({ route: [page, name, tab, subject] }: { route: string[] }) {
  if (page === "") return <Overview />;
  if (page === "apps" && name) return <AppPage id={name} tab={tab ?? ""} subject={subject ?? ""} />;
  if (page === "accounts" && name) return <AccountPage name={name} />;
  if (page === "accounts" && isOperator()) return <Accounts />;
  if (page === "load" && isOperator()) return <Load />;
  if (page === "plans" && isOperator()) return <Plans />;
  if (page === "tokens") return <Tokens />;
  if (page === "log") return <Log />;
  return <Heading title="There is no such page" />;
}

render(<Console />, document.getElementById("root")!);
