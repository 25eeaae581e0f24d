// The official Node SDK, as ../drivers.py describes.
const { createInterface } = require("node:readline");
const Pusher = require("pusher");

const [host, appId, key, secret, encryptionMasterKeyBase64] = process.argv.slice(2);
const sdk = new Pusher({ host, appId, key, secret, encryptionMasterKeyBase64, useTLS: false });

const calls = {
  trigger: ({ channels, name, data, ...params }) => sdk.trigger(channels, name, data, params),
  batch: ({ events }) => sdk.triggerBatch(events),
  send_to_user: ({ user, name, data }) => sdk.sendToUser(user, name, data),
  channels: ({ prefix, info }) => sdk.get({ path: "/channels", params: { filter_by_prefix: prefix, info } }),
  channel: ({ channel, info }) => sdk.get({ path: `/channels/${channel}`, params: { info } }),
  users: ({ channel }) => sdk.get({ path: `/channels/${channel}/users` }),
  terminate: ({ user }) => sdk.terminateUserConnections(user),
  authorize: ({ socket_id, channel, user }) =>
    sdk.authorizeChannel(socket_id, channel, user && { user_id: user, user_info: { name: "Zoë" } }),
  authenticate: ({ socket_id, user }) => sdk.authenticateUser(socket_id, { id: user }),
  webhook: ({ headers, body }) => {
    const lowered = Object.entries(headers).map(([name, value]) => [name.toLowerCase(), value]);
    return sdk.webhook({ headers: Object.fromEntries(lowered), rawBody: body }).getEvents(); // Throws if invalid.
  },
};

(async () => {
  for await (const line of createInterface({ input: process.stdin })) {
    const { call, ...request } = JSON.parse(line);
    try {
      const result = await calls[call](request);
      console.log(JSON.stringify({ result: result.json ? await result.json() : result }));
    } catch (error) {
      console.log(JSON.stringify({ error: error.body ?? error.message }));
    }
  }
})();
