"""Connecting, joining, leaving, signing in and publishing: asks the broker, and applies what it answers."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from msgspec import Struct

from keepwire.hub.broker import CACHED_SIZE, Broker, Done, Event, Hooks, Joined
from keepwire.hub.channel import Channel, Cursor
from keepwire.hub.delivery import Delivery
from keepwire.hub.holds import Holds
from keepwire.hub.pacing import JoinPacer
from keepwire.hub.parts import part_at, part_key
from keepwire.hub.replay import Replay
from keepwire.hub.state import PAUSING, Apps, AppState, Client
from keepwire.hub.tracing import trace_duplicates, trace_events
from keepwire.net.scheduler import Scheduler
from keepwire.protocol import outbound
from keepwire.protocol.inbound import Member, Resume, Rewind
from keepwire.protocol.outbound import Start
from keepwire.tenants.policy import Refusal

_ONE_STEP = 256 * 1024  # A member list up to this size is joined into one message.
_LIVE = Start()
_ANNOUNCEMENT = 130  # Bytes of a member_added beyond the member.


class Join(Struct, gc=False):
    client: Client
    channel: str
    member: Member | None
    resume: Resume | None
    rewind: Rewind | None = None  # It counts only without a resume.


class Hub:
    def __init__(
        self,
        scheduler: Scheduler,
        apps: Apps,
        delivery: Delivery,
        broker: Broker,
        hooks: Hooks,
        holds: Holds,
        pacer: JoinPacer,
    ) -> None:
        self.scheduler = scheduler
        self.apps = apps
        self.broker = broker
        self.joins_under_way = 0
        # Just before an upgrade's freeze, clients' messages are left for the new worker.
        self.deferring = False
        self._delivery = delivery
        self._hooks = hooks
        self._holds = holds
        self._pacer = pacer
        # A client does not ask again after a refusal, so while the broker is away its request waits here.
        self._parked: dict[Client, Callable[[], None]] = {}

    @property
    def idle(self) -> bool:
        return not self._parked and not self._holds and self.broker.idle

    def retry_parked(self) -> None:
        if self._parked and self.broker.available:
            parked, self._parked = self._parked, {}
            for client, retry in parked.items():
                client.app.share.soon(retry)

    def connect(self, client: Client) -> None:
        app = client.app
        app.add(client)
        self.broker.connections_changed(app)
        app.monitor.counters.connects += 1
        if app.monitor.observed:
            app.monitor.note("connect", socket_id=client.socket_id, detail=client.link.address)

    def disconnect(self, client: Client) -> None:
        self._parked.pop(client, None)
        self.scheduler.in_steps(client.app.share, self._disconnect(client))

    def _disconnect(self, client: Client) -> Iterator[None]:
        app = client.app
        for name in tuple(client.channels):
            self.leave(client, name)
            if client.channels:
                yield
        app.remove(client)
        if client.user and client.user.id not in app.users.links:
            self.broker.signed_out(app, client.user.id)
        self.broker.connections_changed(app)
        app.monitor.counters.disconnects += 1
        if app.monitor.observed:
            app.monitor.note("disconnect", socket_id=client.socket_id)

    def may_join(self, join: Join, retry: Callable[[], None]) -> bool:
        """Whether it is this join's turn. If not, `retry` is called when it may be."""
        link, app = join.client.link, join.client.app
        if join.member is None or (channel := app.channels.get(join.channel)) is None:
            return True
        if channel.members.size > _ONE_STEP and link.lag:  # Such a list is outside the outbox's bound.
            link.when_drained(retry)
            return False
        entry = len(join.member.info) + _ANNOUNCEMENT
        listeners = channel.size + 2 * channel.joining  # Those on their way hear of it, and are in its list.
        return self._pacer.admits(app.share, channel.members.size + listeners * entry, entry, retry)

    def join(self, join: Join, done: Done[None]) -> None:
        client = join.client
        if client.link.closing:
            done(None)
        elif not self.broker.available:
            self._parked[client] = partial(self.join, join, done)
        else:
            channel = client.app.open(join.channel)
            channel.joining += 1
            self.joins_under_way += 1
            age, joined = (
                join.rewind.seconds if join.rewind else 0,
                partial(self._joined, join, channel, done),
            )
            self.broker.join(client.app, channel, join.member, age, joined)

    def acknowledge_again(self, client: Client, channel: Channel, resume: Resume | None) -> None:
        """For a client that subscribes to a channel which it has."""
        if client.link not in channel.replaying:
            client.app.share.fanout.catch_up(channel, client.link)
            _acknowledge(client, channel, Start(False) if resume else _LIVE)

    def replay(self, client: Client, channel: Channel, cursor: Cursor) -> Replay:
        return Replay(self.broker, self.scheduler, client, channel, cursor)

    def leave(self, client: Client, name: str) -> None:
        app, channel = client.app, client.app.channels[name]
        app.share.fanout.catch_up(channel, client.link)
        self.broker.left(app, channel, app.unsubscribe(client, channel))
        if app.monitor.observed:
            app.monitor.note("unsubscribe", socket_id=client.socket_id, channel=name)

    def sign_in(self, client: Client, user: Member, watchlist: tuple[str, ...], done: Done[None]) -> None:
        app = client.app
        app.sign_in(client, user)
        if app.monitor.observed:
            app.monitor.note("signin", socket_id=client.socket_id, detail=user.id)
        self._register_user(client, user.id, watchlist, done)

    def publish(
        self, app: AppState, events: Sequence[Event], key: str | None, done: Done[None], start: int = 0
    ) -> None:
        if app.policy.blocks and not start:
            done = partial(self._hold, app, events, done)
        if len(events) == 1 or len(part := part_at(app.policy, events, start)) == len(events):
            self.broker.publish(app, events, key, partial(self._published, app, events, done))
        else:
            then = partial(self._after_part, app, events, key, done, start, start + len(part))
            self.broker.publish(app, part, part_key(key, start), partial(self._published, app, part, then))

    def relay(self, client: Client, channel: Channel, name: str, data: str) -> None:
        """A client event. The broker keeps the order, so the client need not wait for it."""
        user_id = client.channels[channel.name]
        payload = outbound.client_event(name, channel.name, data, user_id)
        relayed = partial(self._relayed, client, channel.name, name, data, user_id)
        self.broker.relay(client.app, channel, name, payload, client.socket_id, relayed)

    def _relayed(
        self, client: Client, channel: str, name: str, data: str, user_id: str | None, refusal: Refusal | None
    ) -> None:
        app, monitor = client.app, client.app.monitor
        if refusal:
            client.refuse(refusal.cause, refusal.message, channel=channel)
            return
        monitor.counters.client_events += 1
        app.policy.count_messages(1)
        if monitor.trace.takes(monitor.trace.events):
            trace_events(self.broker, app, [Event(channel, name, data, client.socket_id)])
        if monitor.observed:
            monitor.note("client_event", channel=channel, event=name, socket_id=client.socket_id, detail=data)
        if app.policy.settings.webhooks:
            facts = {"channel": channel, "event": name, "socket_id": client.socket_id, "data": data}
            sender = {} if user_id is None else {"user_id": user_id}
            self._hooks.emit(app.policy, {"name": "client_event", **facts, **sender})

    def _joined(self, join: Join, channel: Channel, done: Done[None], facts: Joined | Refusal) -> None:
        client, app = join.client, join.client.app
        channel.joining -= 1
        self.joins_under_way -= 1
        if isinstance(facts, Refusal):
            app.close_if_empty(channel)
            if self.broker.available:
                done(facts)
            else:
                self.join(join, done)
            return
        if facts.member:
            self._delivery.add_member(app, channel, *facts.member)
        self._delivery.follow(app, channel, facts.window.position if facts.window else None)
        if client.link.closing:
            app.close_if_empty(channel)
            self.broker.left(app, channel, facts.member.id if facts.member else None)
        else:
            self._admit(join, channel, facts)
        done(None)

    def _admit(self, join: Join, channel: Channel, facts: Joined) -> None:
        client, resume, window = join.client, join.resume, facts.window
        app, monitor, start, cursor = client.app, client.app.monitor, _LIVE, None
        if resume and window and window.covers(resume):
            start, cursor = Start(recovered=True), Cursor(resume.seq, resume.socket_ids)
            monitor.counters.recoveries += 1
        elif resume:
            start = Start(recovered=False)
            monitor.counters.failed_recoveries += 1
        elif join.rewind:
            start = window.rewind(join.rewind, facts.youngest) if window else Start(trimmed=True)
            if window and start.after is not None and start.after < window.head:
                cursor = Cursor(start.after, ())
        app.subscribe(client, channel, facts.member.id if facts.member else None)
        _acknowledge(client, channel, start)
        if cursor:
            self.replay(client, channel, cursor).step()
        elif channel.kind.cache:
            self._send_cached(client, channel.name, facts)
        if facts.count is not None:
            self._delivery.subscription_count(app, channel, facts.count)
        if monitor.observed:
            monitor.note("subscribe", socket_id=client.socket_id, channel=channel.name)

    def _send_cached(self, client: Client, name: str, facts: Joined) -> None:
        if facts.cached:
            client.link.send(*[outbound.event(each.name, name, each.data) for each in facts.cached])
        else:
            client.link.send(outbound.cache_miss(name))
            if facts.report_miss:
                self._hooks.emit(client.app.policy, {"name": "cache_miss", "channel": name})
        if facts.more_cached:
            client.refuse(
                "cache_too_large", f"only the newest {CACHED_SIZE} bytes of {name}'s cache were sent"
            )

    def _register_user(
        self, client: Client, user_id: str, watchlist: tuple[str, ...], done: Done[None]
    ) -> None:
        retry = partial(self._register_user, client, user_id, watchlist, done)

        def registered(online: list[str] | Refusal) -> None:
            if isinstance(online, Refusal):
                retry()
                return
            if watchlist and not client.link.closing:
                _start_watching(client, watchlist, online)
            done(None)

        if client.link.closing:
            done(None)
        elif self.broker.available:
            self.broker.sign_in(client.app, user_id, watchlist, registered)
        else:
            self._parked[client] = retry

    def _published(
        self, app: AppState, events: Sequence[Event], done: Done[None], accepted: bool | Refusal
    ) -> None:
        monitor = app.monitor
        if accepted is True:
            monitor.counters.events += len(events)
            app.policy.count_messages(len(events))
            if monitor.trace.takes(monitor.trace.events, len(events)):
                trace_events(self.broker, app, events)
            if monitor.observed:
                for event in events:
                    monitor.note("event", channel=event.channel, event=event.name, detail=event.data)
        elif accepted is False:
            monitor.counters.duplicate_publishes += 1
            if monitor.trace.takes(monitor.trace.events, len(events)):
                trace_duplicates(app, events)
        else:
            done(accepted)
            return
        done(None)

    def _hold(
        self, app: AppState, events: Sequence[Event], done: Done[None], refusal: Refusal | None
    ) -> None:
        if refusal:
            done(refusal)
        else:
            self._holds.add(app, [event.channel for event in events], partial(done, None))

    def _after_part(
        self,
        app: AppState,
        events: Sequence[Event],
        key: str | None,
        done: Done[None],
        start: int,
        end: int,
        refusal: Refusal | None,
    ) -> None:
        if not refusal and end < len(events) and self.scheduler.holds_up_a_pause:
            refusal, start = PAUSING, end
        if refusal and start:
            taken = f"the first {start} of its {len(events)} events were published"
            done(refusal._replace(message=f"{refusal.message}; {taken}"))
        elif refusal or end == len(events):
            done(refusal)
        else:
            app.share.soon(partial(self.publish, app, events, key, done, end))


def _acknowledge(client: Client, channel: Channel, start: Start) -> None:
    name, members, position = channel.name, channel.members, channel.position
    if not channel.kind.presence:
        client.link.send(outbound.subscribed(name, position, start))
        return
    pieces = outbound.subscribed_to_presence(
        name, members.ids.values(), members.entries.values(), position, start
    )
    if members.size > _ONE_STEP:
        client.link.send_pieces(pieces)
    else:
        client.link.send(b"".join(pieces))


def _start_watching(client: Client, watchlist: tuple[str, ...], online: list[str]) -> None:
    """Where a user already has watchers, the newcomer is told what they were: any change is on its way."""
    client.app.watch(client, watchlist)
    told = {each: client.app.users.online.setdefault(each, each in online) for each in watchlist}
    client.link.send(
        outbound.watchlist([each for each in told if told[each]], [each for each in told if not told[each]])
    )
