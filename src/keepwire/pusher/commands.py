"""What a client can ask for. A mistake gets an error frame, and never closes the socket."""

import time
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

from keepwire.hub.broker import Join
from keepwire.limits.overload import Shed
from keepwire.limits.rate import Check, Verdict
from keepwire.net.frames import encode
from keepwire.protocol import inbound, names, outbound
from keepwire.protocol.inbound import MAX_WATCHLIST, Member, Message, Subscribe
from keepwire.protocol.names import Invalid
from keepwire.protocol.signing import SignatureError, check_auth
from keepwire.tenants.policy import Action, Refusal

if TYPE_CHECKING:
    from keepwire.pusher.session import Session


class _Refused(Exception):
    def __init__(self, cause: str, message: str, status: int = 403) -> None:
        self.refusal = Refusal(cause, message, status)


def handle(session: "Session", message: Message) -> None:
    try:
        if message.event == "pusher:subscribe":
            _subscribe(session, inbound.data_of(message, inbound.SUBSCRIBE))
        elif message.event == "pusher:unsubscribe":
            _unsubscribe(session, inbound.data_of(message, inbound.SUBSCRIBE).channel)
        elif message.event == "pusher:signin":
            _sign_in(session, inbound.data_of(message, inbound.SIGN_IN))
        elif message.event.startswith("client-"):
            _client_event(session, message)
        else:
            raise Invalid(f"unknown event {message.event[:200]!r}; a client's own must start with client-")
    except Invalid as error:
        session.refuse("bad_message", str(error))
    except _Refused as refused:
        session.refuse(refused.refusal.cause, refused.refusal.message)


def _subscribe(session: "Session", request: Subscribe) -> None:
    hub, name = session.gateway.hub, request.channel
    try:
        names.check_channel(name)
        member = _authorize(session, request)
        if name in session.channels:  # The Swift client can ask twice.
            channel = session.space.channels[name]
            session.charge_for(channel)
            if session not in channel.replaying:
                hub.reactor.fanout.seal(channel)
                hub.acknowledge(session, channel, False if request.resume else None)
            return
        limit = session.space.policy.settings.max_channels_per_connection
        if len(session.channels) >= limit:
            raise _Refused("too_many_channels", f"a socket may have {limit} channels")
        if session.space.subscriptions >= session.space.policy.settings.max_subscriptions:
            raise _Refused("too_many_subscriptions", "this app has all of its max_subscriptions")
    except Invalid as error:
        _refuse_subscribe(session, name, Refusal("bad_subscribe", str(error), 400))
    except _Refused as refused:
        _refuse_subscribe(session, name, refused.refusal)
    else:
        resume = request.resume
        if resume and not session.may_resume():
            resume = inbound.Resume("", 0)  # No epoch is empty, so it is told that recovery failed.
        session.hold()
        hub.broker.join(Join(session, name, member, resume), partial(_joined, session, name))


def _unsubscribe(session: "Session", name: str) -> None:
    if name in session.channels:
        session.charge_for(session.space.channels[name])
        session.gateway.hub.leave(session, name)


def _joined(session: "Session", name: str, refusal: Refusal | None) -> None:
    if refusal:
        _refuse_subscribe(session, name, refusal)
    session.release()


def _refuse_subscribe(session: "Session", name: str, refusal: Refusal) -> None:
    """The first frame reaches the connection's handlers, the second the channel's."""
    name = name[: names.MAX_NAME + 1]
    session.refuse(refusal.cause, f"cannot subscribe to {name}: {refusal.message}")
    kind = {400: "InvalidRequest", 401: "AuthError"}.get(refusal.status, "LimitReached")
    session.send(encode(outbound.subscription_error(name, kind, refusal.message, refusal.status)))


def _authorize(session: "Session", request: Subscribe) -> Member | None:
    name, data, kind = request.channel, request.channel_data, names.kind_of(request.channel)
    if name.startswith(names.USER_CHANNEL):
        if session.user is None or name != names.USER_CHANNEL + session.user.id:
            raise _Refused("not_that_user", "only a socket signed in as that user may join", 401)
    elif kind.signed:
        text = f"{session.socket_id}:{name}"
        _check_auth(session, request.auth or "", [f"{text}:{data}"] if data else [text, f"{text}:"])
    if not kind.presence:
        return None
    if data:
        member = inbound.member(data)
        _check_size(session, data, "channel_data")
        return member
    if session.user is None:
        raise Invalid("a presence channel needs channel_data, or a socket that has signed in")
    return session.user


def _check_auth(session: "Session", auth: str, texts: list[str]) -> None:
    policy = session.space.policy
    try:
        check_auth(auth, policy.settings.key, policy.secrets(time.time()), texts)
    except SignatureError as error:
        raise _Refused(error.cause, str(error), 401) from None
    session.auth_by = 0.0


def _check_size(session: "Session", data: str | bytes, what: str) -> None:
    limit = session.space.policy.settings.max_member_size
    if len(data.encode() if isinstance(data, str) else data) > limit:
        raise _Refused("member_too_large", f"{what} is over max_member_size, {limit} bytes", 413)


def _sign_in(session: "Session", request: inbound.SignIn) -> None:
    space = session.space
    _check_auth(session, request.auth, [f"{session.socket_id}::user::{request.user_data}"])
    member, watchlist, data = inbound.user(request.user_data)
    _check_size(session, member.info, "user_info")
    if session.user and session.user.id != member.id:
        raise _Refused("already_signed_in", "this socket has signed in as another user")
    session.send(encode(outbound.signed_in(data)))
    if session.user:
        return
    if not space.policy.settings.watchlists:
        watchlist = []
    if len(watchlist) > MAX_WATCHLIST:
        session.refuse("watchlist_too_long", f"only the first {MAX_WATCHLIST} of the watchlist count", 4302)
    space.sign_in(session, member, tuple(watchlist[:MAX_WATCHLIST]))
    if space.observed:
        space.note("signin", socket_id=session.socket_id, detail=member.id)
    session.hold()
    session.gateway.hub.broker.signed_in(session, member.id, partial(_send_watchlist, session))


def _send_watchlist(session: "Session", online: Iterable[str] | Refusal) -> None:
    if session.watchlist and not isinstance(online, Refusal):
        present = set(online)
        offline = [user_id for user_id in session.watchlist if user_id not in present]
        session.send(encode(outbound.watchlist(list(online), offline)))
    session.release()


def _client_event(session: "Session", message: Message) -> None:
    space, name = session.space, message.channel or ""
    app, data = space.policy.settings, inbound.data_as_text(message)
    names.check_event(message.event)
    if not app.client_events:
        raise _Refused("client_events_off", "this app has client_events turned off")
    if name not in session.channels:
        raise _Refused("not_subscribed", "a client event needs a channel that this socket has joined")
    if not space.channels[name].kind.signed:
        raise _Refused("public_client_event", "client events need a private or presence channel")
    if len(data.encode()) > app.max_event_size:
        raise _Refused("event_too_large", f"the event's data is over {app.max_event_size} bytes")
    if refusal := space.policy.refusal(Action.PUBLISH, time.time()):
        raise _Refused(refusal.cause, refusal.message)
    if session.gateway.overload.level >= Shed.CLIENT_EVENTS:
        raise _Refused("overloaded", "the server is overloaded and sheds client events")
    session.hold()
    if session.user:
        check = Check(f"user:{len(space.id)}:{space.id}:{session.user.id}", app.user_rate)
        session.gateway.limiter.take((check,), partial(_relay, session, name, message.event, data))
    else:
        _relay(session, name, message.event, data, None)


def _relay(session: "Session", name: str, event: str, data: str, verdict: Verdict | None) -> None:
    if verdict and not verdict.allowed:
        session.violate("user_rate", f"this user's sockets are over their limit of {verdict.check.rate}")
    elif name in session.channels:
        user_id = session.channels[name]
        frame = encode(outbound.client_event(event, name, data, user_id))
        done = partial(_relayed, session, name, event, data, user_id)
        session.gateway.hub.broker.relay(session, session.space.channels[name], event, frame, done)
    session.release()  # The broker keeps the order from here, so the session need not wait for it.


def _relayed(
    session: "Session", name: str, event: str, data: str, user_id: str | None, refusal: Refusal | None
) -> None:
    space, socket_id = session.space, session.socket_id
    if refusal:
        session.refuse(refusal.cause, refusal.message)
        return
    space.counters.client_events += 1
    space.policy.count_messages(1)
    if space.observed:
        space.note("client_event", socket_id=socket_id, channel=name, event=event, detail=data)
    if space.policy.settings.webhooks:
        hook = {"name": "client_event", "channel": name, "event": event, "data": data, "socket_id": socket_id}
        session.gateway.hub.hooks.emit(space.policy, hook | ({} if user_id is None else {"user_id": user_id}))
