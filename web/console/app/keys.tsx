import { useState } from "preact/hooks";
import { change, useResource } from "../api";
import { Form } from "../form";
import { moment } from "../format";
import { Card, Choice, Copy, Dialog, Loaded, Notice } from "../ui";
import type { TabProps } from "./page";
import { SNIPPETS, snippet } from "./snippets";

const HIDDEN = "•".repeat(20);

export function Keys({ app, url }: TabProps) {
  const endpoint = useResource<{ url: string | null }>("endpoint", 60_000);
  const [shown, setShown] = useState(false);
  const [sdk, setSdk] = useState(Object.keys(SNIPPETS)[0]);
  const secret = shown ? app.secret : HIDDEN;
  const overlapEnds = Date.parse(app.previous_secret_until ?? "");
  const controls = (
    <>
      <button onClick={() => setShown(!shown)}>{shown ? "Hide secret" : "Show secret"}</button>
      {!app.read_only && <Rotate url={url} signsWebhooks={app.webhooks.length > 0} />}
    </>
  );
  return (
    <>
      <Card title="Keys" actions={controls}>
        {overlapEnds > Date.now() && (
          <Notice>
            The previous secret also works until {moment(overlapEnds / 1000)}. Webhooks have the new one.
          </Notice>
        )}
        <dl class="keys">
          {[
            ["App id", app.id, app.id],
            ["Key", app.key, app.key],
            ["Secret", secret, app.secret],
          ].map(([label, visible, value]) => (
            <div>
              <dt>{label}</dt>
              <dd>
                <code>{visible}</code> <Copy text={value} what={label.toLowerCase()} />
              </dd>
            </div>
          ))}
        </dl>
      </Card>
      <Card
        title="Connect"
        actions={<Choice label="SDK" options={Object.keys(SNIPPETS)} value={sdk} onPick={setSdk} />}
      >
        <Loaded from={endpoint}>
          {({ url: address }) =>
            address === null ? (
              <Notice>
                The server's public address is not known. The operator can set it as public_url.
              </Notice>
            ) : (
              <div class="snippet">
                <pre tabIndex={0}>{snippet(sdk, { ...app, secret }, address)}</pre>
                <Copy text={snippet(sdk, app, address)} what="snippet" />
              </div>
            )
          }
        </Loaded>
      </Card>
    </>
  );
}

function Rotate({ url, signsWebhooks }: { url: string; signsWebhooks: boolean }) {
  const hint = "Such as 1h or 7d. With 0, a leaked secret stops working now.";
  return (
    <Dialog label="Rotate secret">
      {(close) => (
        <Form
          fields={[
            { name: "overlap", label: "The old secret also works for", kind: "time", required: true, hint },
          ]}
          values={{ overlap: "1d" }}
          submit="Rotate"
          outcome={() => (
            <Notice tone={signsWebhooks ? "warn" : "plain"}>
              Webhooks are signed with the new secret at once. Those that your back end rejects are tried
              again for 5 minutes, and after that can be retried on the Webhooks tab.
            </Notice>
          )}
          onSubmit={(edits, checks) => change("POST", `${url}/rotate`, edits, checks).then(close)}
          onCancel={close}
        />
      )}
    </Dialog>
  );
}
