/**
 * Recovery for stock pusher-js and Laravel Echo: after a reconnect, channels that have history deliver what
 * was missed, in order and once.
 *
 * pusher-js drops a frame's `epoch` and `seq` while decoding it, so we read frames at its transport, before
 * any handler runs. Every subscribe passes through `send_event`, where we add the position.
 */

/** Some events of `channel` are gone for good, so load its state afresh. Live events go on arriving. */
export interface Loss {
  channel: string;
  /** `unrecoverable`: history does not reach back far enough. `gap`: events were lost while connected. */
  reason: "unrecoverable" | "gap";
}

export interface Options {
  onLoss?: (loss: Loss) => void;
}

export interface PusherLike {
  send_event(event: string, data: unknown, channel?: string): boolean;
}

export interface EchoLike {
  connector: object;
}

interface Pusher extends PusherLike {
  channel(name: string): { subscribed: boolean } | undefined;
  unsubscribe(name: string): void;
  connection: {
    state: string;
    socket_id: string;
    connection?: { transport: Transport } | null;
    bind(event: string, callback: () => void): void;
  };
}

interface Transport {
  emit(event: string, payload?: { data: string }): unknown;
}

interface Position {
  epoch: string;
  seq: number;
}

interface Frame extends Partial<Position> {
  event?: string;
  channel?: string;
  recovered?: boolean;
}

type Verdict = "deliver" | "duplicate" | Loss["reason"];

const MAX_SOCKET_IDS = 16;
const attached = new WeakMap<Pusher, Recovery>();

/** Turns recovery on for a Pusher or Echo instance. Calling it again only replaces the options. */
export function recover(client: PusherLike | EchoLike, options: Options = {}): void {
  const pusher = ((client as { connector?: { pusher?: Pusher } })?.connector?.pusher ?? client) as Pusher;
  if (typeof pusher?.send_event !== "function") {
    throw new TypeError("recover() takes a Pusher instance, or an Echo whose broadcaster is pusher or reverb");
  }
  const recovery = attached.get(pusher) ?? new Recovery(pusher);
  recovery.options = options;
  attached.set(pusher, recovery);
}

class Recovery {
  options: Options = {};
  private readonly positions = new Map<string, Position>();
  /** Our own, oldest first: an event that excluded one of them must not come back in a replay. */
  private socketIds: string[] = [];

  constructor(private readonly pusher: Pusher) {
    const send = pusher.send_event.bind(pusher);
    pusher.send_event = (event, data, channel) =>
      send(event, event === "pusher:subscribe" ? this.withResume(data as { channel: string }) : data, channel);

    // Leaving a channel while offline sends no frame, so `send_event` would not show it.
    const unsubscribe = pusher.unsubscribe.bind(pusher);
    pusher.unsubscribe = (name) => {
      unsubscribe(name);
      if (!pusher.channel(name)) this.positions.delete(name);
    };

    pusher.connection.bind("connected", () => this.connected());
    if (pusher.connection.state === "connected") this.connected();
  }

  private withResume(subscribe: { channel: string }): object {
    const position = this.positions.get(subscribe.channel);
    if (!position) return subscribe;
    const earlier = this.socketIds.filter((id) => id !== this.pusher.connection.socket_id);
    return { ...subscribe, resume: { ...position, socket_ids: earlier.slice(-MAX_SOCKET_IDS) } };
  }

  private connected(): void {
    const manager = this.pusher.connection;
    const transport = manager.connection?.transport;
    if (!transport) return; // An earlier handler of this event has disconnected again.
    this.socketIds = [...this.socketIds.slice(-MAX_SOCKET_IDS), manager.socket_id];

    const emit = transport.emit.bind(transport);
    transport.emit = (event, payload) => {
      // What an abandoned transport still receives never reaches the app, so it must not move a position.
      const frame = event === "message" && manager.connection?.transport === transport && parse(payload!.data);
      if (!frame || !frame.channel) return emit(event, payload);
      const verdict = this.advance(frame.channel, frame);
      try {
        if (verdict !== "duplicate") emit(event, payload);
      } finally {
        if (verdict === "gap" || verdict === "unrecoverable") this.report({ channel: frame.channel, reason: verdict });
      }
      return transport;
    };
  }

  private advance(channel: string, { event, epoch, seq, recovered }: Frame): Verdict {
    const last = this.positions.get(channel);
    const acknowledgement = event === "pusher_internal:subscription_succeeded";
    if (epoch === undefined || seq === undefined) {
      // An acknowledgement without a position, after one with: the channel no longer has history.
      return acknowledgement && this.positions.delete(channel) ? "unrecoverable" : "deliver";
    }
    if (acknowledgement) {
      // The replay follows, so the position stays behind the head that the acknowledgement names.
      if (recovered && last) this.positions.set(channel, { epoch, seq: last.seq });
      else if (recovered === false || !last) this.positions.set(channel, { epoch, seq });
      return recovered === false ? "unrecoverable" : "deliver";
    }
    // Either a straggler after an unsubscribe, or a channel that was joined before recover() was called.
    if (!last && !this.pusher.channel(channel)?.subscribed) return "deliver";

    const announcedGap = event === "pusher_internal:gap";
    if (!announcedGap && last?.epoch === epoch && seq <= last.seq) return "duplicate";
    this.positions.set(channel, { epoch, seq });
    const renumbered = last && last.epoch !== epoch && !(last.seq === 0 && seq === 1);
    return announcedGap || renumbered ? "gap" : "deliver";
  }

  private report(loss: Loss): void {
    if (this.options.onLoss) this.options.onLoss(loss);
    else console.warn(`keepwire: events of ${loss.channel} were lost (${loss.reason}); pass onLoss to handle this`);
  }
}

function parse(text: string): Frame | null {
  try {
    return JSON.parse(text);
  } catch {
    return null; // pusher-js reports it.
  }
}
