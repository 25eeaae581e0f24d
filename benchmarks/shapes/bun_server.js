// A baseline: signed publishes and public subscriptions on Bun's native topics (uWebSockets), and no more.
const { PORT, APP_SECRET } = process.env;
const signer = new Bun.CryptoHasher("sha256", APP_SECRET);
const ESTABLISHED = JSON.stringify({
  event: "pusher:connection_established",
  data: JSON.stringify({ socket_id: "1.1", activity_timeout: 120 }),
});

function isSigned(url, body) {
  const [path, query] = url.slice(url.indexOf("/apps/")).split("?");
  const pairs = query.split("&").sort();
  const [signature] = pairs.splice(pairs.findIndex((pair) => pair.startsWith("auth_signature=")), 1);
  const digest = signer.copy().update(`POST\n${path}\n${pairs.join("&")}`).digest("hex");
  return signature === `auth_signature=${digest}` && pairs.includes(`body_md5=${Bun.MD5.hash(body, "hex")}`);
}

async function publish(request) {
  const body = await request.text();
  if (!isSigned(request.url, body)) return new Response("bad signature", { status: 401 });
  const { name, channels, data } = JSON.parse(body);
  for (const channel of channels) server.publish(channel, JSON.stringify({ event: name, channel, data }));
  return new Response("{}");
}

const server = Bun.serve({
  hostname: "127.0.0.1",
  port: Number(PORT),
  fetch(request) {
    if (request.method === "POST") return publish(request);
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
