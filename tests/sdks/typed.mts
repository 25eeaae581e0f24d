// Checked by tsc and never run.
import type Echo from "laravel-echo";
import type Pusher from "pusher-js";
import { keep, position, recover, resume, rewind, updateMember } from "../../src/keepwire/static/keepwire.mjs";

declare const pusher: Pusher;
declare const echo: Echo<"reverb">;

recover(pusher);
recover(echo, { onLoss: ({ channel, reason }) => console.log(channel.toUpperCase(), reason === "gap") });
// @ts-expect-error: a key is not a client
recover("key");

rewind(echo, "news", "5m");
resume(pusher, "news", position(pusher, "news") ?? { epoch: "a", seq: 0 });
keep(pusher, "news", () => "text")?.toUpperCase();
updateMember(echo, "presence-room").catch(console.error);
