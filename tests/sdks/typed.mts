// Checked by tsc and never run.
import type Echo from "laravel-echo";
import type Pusher from "pusher-js";
import { recover } from "../../src/keepwire/static/keepwire.mjs";

declare const pusher: Pusher;
declare const echo: Echo<"reverb">;

recover(pusher);
recover(echo, { onLoss: ({ channel, reason }) => console.log(channel.toUpperCase(), reason === "gap") });
// @ts-expect-error: a key is not a client
recover("key");
