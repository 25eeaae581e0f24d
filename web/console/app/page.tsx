import type { FunctionComponent } from "preact";
import { isOperator, path, useResource } from "../api";
import { StandingNotice } from "../pages/standing";
import type { App } from "../types";
import { Badge, Heading, Loaded } from "../ui";
import { Channels } from "./channels";
import { Debug } from "./debug";
import { History } from "./history";
import { Keys } from "./keys";
import { Settings } from "./settings";
import { Summary } from "./summary";
import { Telemetry } from "./telemetry";
import { Trace } from "./trace";
import { Users } from "./users";
import { Webhooks } from "./webhooks";

/** `url` is the app's place in the API, and after "#/" on this page. `subject` follows the tab there. */
export type TabProps = { app: App; url: string; subject?: string };

const TABS: [name: string, label: string, view: FunctionComponent<TabProps>][] = [
  ["", "Summary", Summary],
  ["channels", "Channels", Channels],
  ["history", "History", History],
  ["users", "Users", Users],
  ["trace", "Trace", Trace],
  ["debug", "Debug console", Debug],
  ["webhooks", "Webhooks", Webhooks],
  ["telemetry", "Telemetry", Telemetry],
  ["keys", "Keys", Keys],
  ["settings", "Settings", Settings],
];

export function AppPage({ id, tab, subject }: { id: string; tab: string; subject: string }) {
  const url = path`apps/${id}`;
  const found = useResource<App>(url);
  const [current, , View] = TABS.find(([name]) => name === tab) ?? TABS[0];
  return (
    <Loaded from={found}>
      {(app) => (
        <>
          <Heading
            title={app.name ?? app.id}
            note={
              <>
                {!app.enabled && <Badge tone="bad">Disabled</Badge>}
                {isOperator() && app.account && <a href={path`#/accounts/${app.account}`}>{app.account}</a>}
              </>
            }
          />
          <nav class="tabs" aria-label="This app">
            {TABS.map(([name, label]) => (
              <a href={`#/${url}/${name}`} aria-current={name === current ? "page" : undefined}>
                {label}
              </a>
            ))}
          </nav>
          {app.account && <StandingNotice name={app.account} app={app.id} />}
          <View app={app} url={url} subject={subject} />
        </>
      )}
    </Loaded>
  );
}
