// A baseline: signed publishes and public subscriptions on Bun's native topics (uWebSockets), and no more.
const { PORT, APP_SECRET, SSL_ENABLED, SSL_CERT_PATH, SSL_KEY_PATH } = process.env;
const signer = new Bun.CryptoHasher("sha256", APP_SECRET);
const SIGNATURE = "auth_signature=";
const ESTABLISHED = JSON.stringify({
  event: "pusher:connection_established",
  data: JSON.stringify({ socket_id: "1.1", activity_timeout: 120 }),
});

function isSigned(url, body) {
  const queryAt = url.indexOf("?");
  const pairs = [];
  let signature;
  for (const pair of url.slice(queryAt + 1).split("&")) {
    if (pair.startsWith(SIGNATURE)) signature = pair.slice(SIGNATURE.length);
    else pairs.push(pair);
  }
  const text = `POST\n${url.slice(url.indexOf("/apps/"), queryAt)}\n${pairs.sort().join("&")}`;
  return signature === signer.copy().update(text).digest("hex") && pairs.includes(`body_md5=${Bun.MD5.hash(body, "hex")}`);
}

async function publish(request, server) {
  const url = request.url;
  const body = await request.text();
  if (!isSigned(url, body)) return new Response("bad signature", { status: 401 });
  const { name, channels, data } = JSON.parse(body);
  for (const channel of channels) server.publish(channel, JSON.stringify({ event: name, channel, data }));
  return new Response("{}");
}

Bun.serve({
  hostname: "127.0.0.1",
  port: Number(PORT),
  tls: SSL_ENABLED ? { cert: Bun.file(SSL_CERT_PATH), key: Bun.file(SSL_KEY_PATH) } : undefined,
  fetch(request, server) {
    if (request.method === "POST") return publish(request, server);
    if (!server.upgrade(request)) return new Response("expected a WebSocket", { status: 400 });
  },
  websocket: {
    open: (socket) => void socket.send(ESTABLISHED),
    message(socket, text) {
      const { channel } = JSON.parse(text).data;
      socket.subscribe(channel);
      socket.send(JSON.stringify({ event: "pusher_internal:subscription_succeeded", channel, data: "{}" }));
    },
  },
});
