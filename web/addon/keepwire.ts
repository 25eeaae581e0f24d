/**
 * Recovery for stock pusher-js and Laravel Echo: channels that have history deliver what was missed, in order
 * and once, and can start in the past. It is one file with no imports, so that it can be copied.
 *
 * pusher-js drops a frame's `epoch` and `seq` while decoding it, so we read frames at its transport, before
 * any handler runs. Every subscribe passes through `send_event`, where we add the position.
 */

/** A place in a channel's history. */
export interface Position {
  epoch: string;
  seq: number;
}

/** Some events of `channel` may be gone for good, so load its state afresh. Live events go on arriving. */
export interface Loss {
  channel: string;
  /**
   * `unrecoverable`: history does not reach back far enough. `gap`: events were lost while connected.
   * `no_history`: the client was away, and the channel keeps nothing. `trimmed`: a `rewind` lacks its start.
   */
  reason: "unrecoverable" | "gap" | "no_history" | "trimmed";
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

type Client = PusherLike | EchoLike;

/** Turns recovery on for a Pusher or Echo instance. Calling it again only replaces the options. */
export function recover(client: Client, options: Options = {}): void {
  attach(client, "recover").options = options;
}

/** Starts `channel` with its last events: a number of them, or an age such as "5m". Call it before subscribing. */
export function rewind(client: Client, channel: string, amount: number | string): void {
  attach(client, "rewind").beforeSubscribing(channel).rewind = amount;
}

/** Starts `channel` just after `position`. Call it before subscribing. It comes before a rewind. */
export function resume(client: Client, channel: string, position: Position): void {
  if (!isPosition(position)) throw new TypeError("resume() takes a position: { epoch: string, seq: number }");
  attach(client, "resume").beforeSubscribing(channel).position = { epoch: position.epoch, seq: position.seq };
}

/**
 * Keeps the channel's position through a reload of this tab, together with what `state` returns then, which
 * must be JSON. Called before subscribing, it returns that state and resumes just after it. A position alone
 * would be wrong for a page that has lost what it drew, so if nothing was kept it returns undefined.
 */
export function keep<State>(client: Client, channel: string, state: () => State): State | undefined {
  if (typeof state !== "function") throw new TypeError("keep() takes a function that returns the page's state");
  return attach(client, "keep").keep(channel, state) as State | undefined;
}

/** The position of the channel's last numbered event, which in a handler is the event that is being handled. */
export function position(client: Client, channel: string): Position | undefined {
  const found = attach(client, "position").tracks.get(channel)?.position;
  return found && { ...found };
}

/**
 * Authorizes a presence channel again, and sends the `user_info` that the back end now gives. It resolves once
 * that is sent. If it differs, every member's channel then emits `pusher:member_updated`.
 */
export function updateMember(client: Client, channel: string): Promise<void> {
  const { pusher } = attach(client, "updateMember");
  return new Promise((resolve, reject) => {
    const joined = pusher.channel(channel);
    const socketId = pusher.connection.socket_id;
    if (!joined?.members || !joined.subscribed) throw new Error(`${channel} is not a joined presence channel`);
    joined.authorize(socketId, (error, signed) => {
      if (error) return reject(error);
      const data = { channel, auth: signed.auth, channel_data: signed.channel_data };
      const stillJoined = joined.subscribed && socketId === pusher.connection.socket_id;
      if (stillJoined && pusher.send_event("pusher:update_member", data)) resolve();
      else reject(new Error(`${channel} was left while the update was being authorized`));
    });
  });
}

interface Emitter {
  emit(event: string, data?: unknown, metadata?: object): unknown;
}

interface Channel extends Emitter {
  name: string;
  subscribed: boolean;
  subscriptionCancelled: boolean;
  members?: { myID: string; me: unknown; get(id: string): unknown; addMember(data: object): unknown };
  authorize(socketId: string, done: (error: unknown, signed: { auth: string; channel_data?: string }) => void): void;
}

interface Pusher extends PusherLike {
  key: string;
  user?: Emitter & { serverToUserChannel: Channel | null };
  channel(name: string): Channel | undefined;
  allChannels(): Channel[];
  unsubscribe(name: string): void;
  connection: {
    state: string;
    socket_id: string;
    connection?: { transport: Transport } | null;
    bind(event: string, callback: (message: Message) => void): void;
  };
}

interface Transport {
  emit(event: string, payload?: { data: string }): unknown;
}

interface Message {
  event: string;
  channel: string;
  data: { user_id: string };
}

interface Frame extends Partial<Position> {
  event?: string;
  channel?: string;
  recovered?: boolean;
  after?: number;
  trimmed?: boolean;
}

/** What we know of one channel, from before its first subscribe until it is left. */
interface Track {
  position?: Position;
  /** Ours, oldest first: an event that excluded one of them must not come back in a replay. */
  socketIds: string[];
  /** The socket on which it was last acknowledged. */
  joinedOn?: string;
  /** What its last subscribe asked for. */
  asked?: { resume?: Position; rewind?: number | string };
  rewind?: number | string;
  state?: () => unknown;
}

type Verdict = "deliver" | "swallow" | Loss["reason"];

const MAX_SOCKET_IDS = 16;
const attached = new WeakMap<Pusher, Recovery>();

function attach(client: Client, caller: string): Recovery {
  const pusher = ((client as { connector?: { pusher?: Pusher } })?.connector?.pusher ?? client) as Pusher;
  if (typeof pusher?.send_event !== "function") {
    throw new TypeError(`${caller}() takes a Pusher instance, or an Echo whose broadcaster is pusher or reverb`);
  }
  if (!attached.has(pusher)) attached.set(pusher, new Recovery(pusher));
  return attached.get(pusher)!;
}

class Recovery {
  options: Options = {};
  readonly tracks = new Map<string, Track>();

  constructor(readonly pusher: Pusher) {
    const send = pusher.send_event.bind(pusher);
    pusher.send_event = (event, data, channel) =>
      send(event, event === "pusher:subscribe" ? this.withStart(data as { channel: string }) : data, channel);

    // Leaving a channel while offline sends no frame, so `send_event` would not show it.
    const unsubscribe = pusher.unsubscribe.bind(pusher);
    pusher.unsubscribe = (name) => {
      unsubscribe(name);
      if (this.find(name)) return;
      this.stopKeeping(name);
      this.tracks.delete(name);
    };

    for (const channel of [...pusher.allChannels(), pusher.user?.serverToUserChannel]) {
      if (channel?.subscribed) Object.assign(this.track(channel.name), { asked: {}, joinedOn: this.socketId });
    }
    pusher.connection.bind("message", (message) => this.followMembers(message));
    pusher.connection.bind("connected", () => this.connected());
    if (pusher.connection.state === "connected") this.connected();
  }

  beforeSubscribing(channel: string): Track {
    const track = this.track(channel);
    if (this.hasBegun(channel)) throw new Error(`${channel} has begun; say where it starts before subscribing`);
    return track;
  }

  keep(channel: string, state: () => unknown): unknown {
    const track = this.track(channel);
    track.state = state;
    // A hidden page may be ended without a `pagehide`. After a crash the older pair still belongs together.
    addEventListener("pagehide", this.save);
    document.addEventListener("visibilitychange", this.save);
    const kept = !this.hasBegun(channel) && inStorage((storage) => JSON.parse(storage.getItem(this.key(channel))!));
    if (!kept) return undefined;
    track.position = kept.position;
    track.joinedOn = kept.joinedOn;
    track.socketIds = [...kept.socketIds, ...track.socketIds];
    return kept.state;
  }

  private readonly save = (): void => {
    for (const [channel, { state, position, joinedOn, socketIds }] of this.tracks) {
      if (!state || !(position || joinedOn)) continue;
      const kept = () => JSON.stringify({ state: state(), position, joinedOn, socketIds });
      inStorage((storage) => storage.setItem(this.key(channel), kept()));
    }
  };

  private stopKeeping(channel: string): void {
    const track = this.tracks.get(channel);
    if (!track?.state) return;
    track.state = undefined;
    inStorage((storage) => storage.removeItem(this.key(channel)));
  }

  private key(channel: string): string {
    return `keepwire ${this.pusher.key} ${channel}`;
  }

  private get socketId(): string {
    return this.pusher.connection.socket_id;
  }

  private find(name: string): Channel | undefined {
    const ofUser = this.pusher.user?.serverToUserChannel;
    return ofUser?.name === name ? ofUser : this.pusher.channel(name);
  }

  /** Not if it was left before its acknowledgement, as React's strict mode does before it subscribes again. */
  private hasBegun(channel: string): boolean {
    return !!this.tracks.get(channel)?.asked && !this.find(channel)?.subscriptionCancelled;
  }

  private track(channel: string): Track {
    if (!this.tracks.has(channel)) this.tracks.set(channel, { socketIds: this.socketId ? [this.socketId] : [] });
    return this.tracks.get(channel)!;
  }

  private withStart(subscribe: { channel: string }): object {
    // pusher-js goes on with an authorization that a reconnect and an unsubscribe have overtaken.
    if (!this.find(subscribe.channel)) return subscribe;
    const track = this.track(subscribe.channel);
    if (track.position) {
      const earlier = track.socketIds.filter((id) => id !== this.socketId).slice(-MAX_SOCKET_IDS);
      track.asked = { resume: track.position };
      return { ...subscribe, resume: { ...track.position, socket_ids: earlier } };
    }
    track.asked = { rewind: track.joinedOn ? 0 : track.rewind }; // 0, or a rule's default would repeat events.
    return { ...subscribe, ...track.asked };
  }

  private connected(): void {
    const manager = this.pusher.connection;
    const transport = manager.connection?.transport;
    if (!transport) return; // An earlier handler of this event has disconnected again.
    for (const track of this.tracks.values()) {
      const earlier = track.socketIds.filter((id) => id !== this.socketId);
      track.socketIds = [...earlier.slice(-MAX_SOCKET_IDS), this.socketId];
    }

    const emit = transport.emit.bind(transport);
    transport.emit = (event, payload) => {
      // What an abandoned transport still receives never reaches the app, so it must not move a position.
      const frame = event === "message" && manager.connection?.transport === transport && parse(payload!.data);
      if (!frame || !frame.channel) return emit(event, payload);
      const verdict = this.judge(frame.channel, frame);
      if (verdict === "swallow") return transport;
      try {
        this.withPosition(frame.channel, frame, () => emit(event, payload));
      } finally {
        if (verdict !== "deliver") this.report({ channel: frame.channel, reason: verdict });
      }
      return transport;
    };
  }

  private judge(channel: string, frame: Frame): Verdict {
    if (frame.event === "pusher_internal:subscription_succeeded") {
      return this.find(channel) ? this.acknowledged(this.track(channel), frame) : "deliver";
    }
    const track = this.tracks.get(channel);
    const announcedGap = frame.event === "pusher_internal:gap";
    if (!track) return "deliver";
    if (track.joinedOn !== this.socketId) {
      // A straggler from before an unsubscribe. It would come before the past that we have asked for.
      return isPosition(frame) && (track.position || track.rewind) ? "swallow" : "deliver";
    }
    if (!isPosition(frame)) return announcedGap ? "gap" : "deliver";

    const { epoch, seq } = frame;
    const last = track.position;
    if (!announcedGap && last?.epoch === epoch && seq <= last.seq) return "swallow";
    track.position = { epoch, seq };
    const renumbered = last && last.epoch !== epoch && !(last.seq === 0 && seq === 1);
    return announcedGap || renumbered ? "gap" : "deliver";
  }

  private acknowledged(track: Track, frame: Frame): Verdict {
    const { position: last, joinedOn, asked } = track;
    if (joinedOn === this.socketId) return "deliver"; // It was asked twice, and its events have gone on.
    track.joinedOn = this.socketId;
    track.asked ??= {};
    // A replay follows, so the position stays behind the head that the acknowledgement names.
    if (frame.recovered && last && last.epoch === asked?.resume?.epoch && last.seq >= asked.resume.seq) return "deliver";
    track.position = isPosition(frame) ? { epoch: frame.epoch, seq: frame.after ?? frame.seq } : undefined;
    if (last || frame.recovered === false) return "unrecoverable";
    if (joinedOn) return track.position ? "unrecoverable" : "no_history";
    return track.rewind && (frame.trimmed || track.rewind !== asked?.rewind) ? "trimmed" : "deliver";
  }

  /** While `deliver` runs, handlers find the frame's position in their second argument. */
  private withPosition(channel: string, frame: Frame, deliver: () => void): void {
    const emitter: Partial<Emitter> | undefined = channel[0] === "#" ? this.pusher.user : this.find(channel);
    if (!emitter || !isPosition(frame) || frame.event?.startsWith("pusher_internal:")) return deliver();
    const emit = emitter.emit!;
    const position = { epoch: frame.epoch, seq: frame.seq };
    emitter.emit = (event, data, metadata) => {
      emitter.emit = emit;
      return emit.call(emitter, event, data, { ...metadata, position });
    };
    try {
      deliver();
    } finally {
      emitter.emit = emit;
    }
  }

  private followMembers({ event, channel, data }: Message): void {
    const joined = event === "pusher_internal:member_updated" && this.find(channel);
    if (!joined || !joined.members?.get(data.user_id)) return;
    const member = joined.members.addMember(data); // Which only replaces one that it has.
    joined.members.me = joined.members.get(joined.members.myID);
    joined.emit("pusher:member_updated", member);
  }

  private report(loss: Loss): void {
    if (!this.tracks.has(loss.channel)) return; // It has just been left.
    this.stopKeeping(loss.channel); // Or a reload would bring back the state with its hole, and say nothing.
    if (this.options.onLoss) this.options.onLoss(loss);
    else console.warn(`keepwire: events of ${loss.channel} may be lost (${loss.reason}); pass onLoss to handle this`);
  }
}

function isPosition<T extends Partial<Position>>(given: T): given is T & Position {
  return typeof given?.epoch === "string" && Number.isSafeInteger(given.seq) && given.seq! >= 0;
}

/** Storage may be full or forbidden. The page then starts as it did the first time. */
function inStorage<T>(use: (storage: Storage) => T): T | undefined {
  try {
    return use(sessionStorage);
  } catch (error) {
    console.warn("keepwire: cannot keep a position through a reload", error);
    return undefined;
  }
}

function parse(text: string): Frame | null {
  try {
    return JSON.parse(text);
  } catch {
    return null; // pusher-js reports it.
  }
}
