// What to paste into each SDK.
import type { App } from "../types";

/** The texts are already quoted. `prefix` is empty when the server has none. */
type Place = {
  id: string;
  key: string;
  secret: string;
  host: string;
  port: number;
  tls: boolean;
  prefix: string;
};

const quote = JSON.stringify;
const unquote = JSON.parse;
const needsNoPrefix = (comment: string, { prefix }: Place) =>
  prefix && `${comment} This SDK has no setting for the path prefix ${prefix}.\n`;

export const SNIPPETS: Record<string, (place: Place) => string> = {
  "pusher-js": ({ key, host, port, tls, prefix }) => `const pusher = new Pusher(${key}, {
  wsHost: ${host},
  wsPort: ${port},
  wssPort: ${port},${prefix && `\n  wsPath: ${prefix},`}
  httpHost: ${host}, // Without this, it falls back to Pusher's cloud.
  httpPort: ${port},
  httpsPort: ${port},${prefix && `\n  httpPath: ${quote(`${unquote(prefix)}/pusher`)},`}
  forceTLS: ${tls},
  enabledTransports: ["ws", "xhr_streaming", "xhr_polling"],
  cluster: "keepwire", // Required, and not used.
});
pusher.subscribe("my-channel").bind("my-event", (data) => console.log(data));`,

  Laravel: ({ id, key, secret, host, port, tls, prefix }) => `# .env
BROADCAST_CONNECTION=pusher
PUSHER_APP_ID=${id}
PUSHER_APP_KEY=${key}
PUSHER_APP_SECRET=${secret}
PUSHER_APP_CLUSTER=keepwire
PUSHER_HOST=${host}
PUSHER_PORT=${port}
PUSHER_SCHEME=${tls ? "https" : "http"}
${["APP_KEY", "APP_CLUSTER", "HOST", "PORT", "SCHEME"].map((name) => `VITE_PUSHER_${name}="\${PUSHER_${name}}"`).join("\n")}
${["APP_KEY", "HOST", "PORT", "SCHEME"].map((name) => `VITE_REVERB_${name}="\${PUSHER_${name}}"`).join("\n")}
# For React and Vue: configureEcho({ broadcaster: "reverb" }), since "pusher" insists on TLS.${
    prefix && `\n# Also set 'path' => ${prefix} in config/broadcasting.php, and wsPath in Echo.`
  }`,

  Python: (place) => `${needsNoPrefix("#", place)}import pusher

client = pusher.Pusher(
    app_id=${place.id},
    key=${place.key},
    secret=${place.secret},
    host=${place.host},
    port=${place.port},
    ssl=${place.tls ? "True" : "False"},
)
client.trigger("my-channel", "my-event", {"message": "hello"})`,

  Node: (place) => `${needsNoPrefix("//", place)}const Pusher = require("pusher");

const pusher = new Pusher({
  appId: ${place.id},
  key: ${place.key},
  secret: ${place.secret},
  host: ${place.host},
  port: ${place.port},
  useTLS: ${place.tls},
});
pusher.trigger("my-channel", "my-event", { message: "hello" });`,

  PHP: ({ id, key, secret, host, port, tls, prefix }) =>
    `$pusher = new Pusher\\Pusher(${[key, secret, id].join(", ").replaceAll("$", "\\$")}, [
    "host" => ${host},
    "port" => ${port},${prefix && `\n    "path" => ${prefix},`}
    "scheme" => "${tls ? "https" : "http"}",
]);
$pusher->trigger("my-channel", "my-event", ["message" => "hello"]);`,

  Go: (place) => `${needsNoPrefix("//", place)}client := pusher.Client{
	AppID:  ${place.id},
	Key:    ${place.key},
	Secret: ${place.secret},
	Host:   ${quote(`${unquote(place.host)}:${place.port}`)},
	Secure: ${place.tls},
}
err := client.Trigger("my-channel", "my-event", map[string]string{"message": "hello"})`,

  Java: (place) => `${needsNoPrefix("//", place)}PusherOptions options = new PusherOptions()
    .setHost(${place.host})
    .${place.tls ? "setWssPort" : "setWsPort"}(${place.port})
    .setUseTLS(${place.tls});
Pusher pusher = new Pusher(${place.key}, options);
pusher.connect();
pusher.subscribe("my-channel").bind("my-event", event -> System.out.println(event.getData()));`,
};

export function snippet(sdk: string, app: App, address: string): string {
  const url = new URL(address);
  const tls = url.protocol === "https:";
  const everywhere = ["0.0.0.0", "[::]"].includes(url.hostname);
  const prefix = url.pathname.replace(/\/$/, "");
  return SNIPPETS[sdk]({
    id: quote(app.id),
    key: quote(app.key),
    secret: quote(app.secret),
    host: quote(everywhere ? location.hostname : url.hostname),
    port: Number(url.port) || (tls ? 443 : 80),
    tls,
    prefix: prefix && quote(prefix),
  });
}
