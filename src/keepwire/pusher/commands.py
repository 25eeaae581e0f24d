"""What a client can ask for. A mistake gets an error message, and never closes the socket.

Each command either raises, or sees that the sender's `on_handled` is called once, now or later.
"""

import time
from functools import partial

from keepwire.hub.hub import Join
from keepwire.hub.state import NO_MEMORY, Client
from keepwire.limits.overload import Shed
from keepwire.limits.rate import Check, Verdict
from keepwire.protocol import inbound, names, outbound
from keepwire.protocol.inbound import MAX_WATCHLIST, Member, Message, Resume, SignIn, Subscribe
from keepwire.protocol.names import Invalid
from keepwire.protocol.signing import SignatureError, check_auth
from keepwire.pusher.allowance import Allowance
from keepwire.pusher.gateway import Gateway
from keepwire.pusher.steps import Refused
from keepwire.tenants.policy import Action, Refusal

_UNRECOVERABLE = Resume("", 0)  # No epoch is empty.


class Sender(Client):
    """What a command needs of the session whose message it handles."""

    __slots__ = ("allowance", "gateway")
    allowance: Allowance
    gateway: Gateway

    def on_handled(self) -> None:
        raise NotImplementedError

    def retry(self) -> None:
        raise NotImplementedError


def start(client: Sender, message: Message) -> bool:
    """False if nothing was done, and the message must be handled again after the sender's `retry`."""
    event = message.event
    try:
        if event == "pusher:subscribe":
            return _subscribe(client, inbound.data_of(message, inbound.SUBSCRIBE))
        if event.startswith("client-"):
            _client_event(client, event, message.channel or "", inbound.data_as_text(message))
        elif event == "pusher:unsubscribe":
            _unsubscribe(client, inbound.data_of(message, inbound.SUBSCRIBE).channel)
        elif event == "pusher:update_member":
            _update_member(client, inbound.data_of(message, inbound.SUBSCRIBE))
        elif event == "pusher:signin":
            _sign_in(client, inbound.data_of(message, inbound.SIGN_IN))
        else:
            raise Invalid(f"unknown event {event[:200]!r}; a client's own must start with client-")
    except Invalid as error:
        _end(client, message.channel, Refusal("bad_message", str(error), 400))
    except Refused as refused:
        _end(client, message.channel, refused.refusal)
    return True


def _end(client: Sender, channel: str | None, result: object) -> None:
    if type(result) is Refusal:
        client.refuse(result.cause, result.message, channel=channel)
    client.on_handled()


def _subscribe(client: Sender, request: Subscribe) -> bool:
    app, hub, name, resume = client.app, client.gateway.hub, request.channel, request.resume
    try:
        names.check_channel(name)
        rewind = app.policy.rule(name).rewind if request.rewind is None else inbound.rewind(request.rewind)
        join = Join(client, name, _authorize(client, request), resume, rewind if any(rewind) else None)
        if join.member and not hub.may_join(join, client.retry):
            return False
        if name in client.channels:  # The Swift client can ask twice.
            client.allowance.charge_for(client, hub.scheduler.now, app.channels[name])
            hub.acknowledge_again(client, app.channels[name], resume)
            client.on_handled()
            return True
        if len(client.channels) >= (limit := app.policy.settings.max_channels_per_connection):
            raise _refused("too_many_channels", f"a socket may have {limit} channels")
        if app.subscriptions >= app.policy.settings.max_subscriptions:
            raise _refused("too_many_subscriptions", "this app has all of its max_subscriptions")
        if not app.may_grow:
            raise Refused(NO_MEMORY)
        if (resume or join.rewind) and not client.allowance.may_resume(client, hub.scheduler.now):
            join.resume = _UNRECOVERABLE
    except Invalid as error:
        _end_subscribe(client, name, Refusal("bad_subscribe", str(error), 400))
    except Refused as refused:
        _end_subscribe(client, name, refused.refusal)
    else:
        hub.join(join, partial(_end_subscribe, client, name))
    return True


def _end_subscribe(client: Sender, name: str, refusal: Refusal | None) -> None:
    if refusal:  # The first message reaches the connection's handlers, the second the channel's.
        name = name[: names.MAX_NAME + 1]
        client.refuse(refusal.cause, f"cannot subscribe to {name}: {refusal.message}", channel=name)
        kind = {400: "InvalidRequest", 401: "AuthError"}.get(refusal.status, "LimitReached")
        client.link.send(outbound.subscription_error(name, kind, refusal.message, refusal.status))
    client.on_handled()


def _unsubscribe(client: Sender, name: str) -> None:
    if name in client.channels:
        hub = client.gateway.hub
        client.allowance.charge_for(client, hub.scheduler.now, client.app.channels[name])
        hub.leave(client, name)
    client.on_handled()


def _update_member(client: Sender, request: Subscribe) -> None:
    name = request.channel
    if client.channels.get(name) is None:
        raise _refused("not_subscribed", "update_member needs a presence channel that this socket has joined")
    if (member := _authorize(client, request)) is None or member.id != client.channels[name]:
        raise _refused("not_that_user", "channel_data must name the user that this socket joined as", 401)
    if refusal := client.app.policy.refusal(Action.PUBLISH, time.time()):
        raise Refused(refusal)
    client.gateway.hub.broker.update_member(client.app, name, member, partial(_end, client, name))


def _sign_in(client: Sender, request: SignIn) -> None:
    _check_auth(client, request.auth, [f"{client.socket_id}::user::{request.user_data}"])
    user, watchlist, data = inbound.user(request.user_data)
    _check_size(client, user.info, "user_info")
    if client.user and client.user.id != user.id:
        raise _refused("already_signed_in", "this socket has signed in as another user")
    if not client.user and not client.app.may_grow:
        raise Refused(NO_MEMORY)
    client.link.send(outbound.signed_in(data))
    if client.user:
        client.on_handled()
        return
    if not client.app.policy.settings.watchlists:
        watchlist = []
    if len(watchlist) > MAX_WATCHLIST:
        client.refuse("watchlist_too_long", f"only the first {MAX_WATCHLIST} of the watchlist count", 4302)
    client.gateway.hub.sign_in(client, user, tuple(watchlist[:MAX_WATCHLIST]), partial(_end, client, None))


def _client_event(client: Sender, event: str, name: str, data: str) -> None:
    gateway, app, settings = client.gateway, client.app, client.app.policy.settings
    names.check_event(event)
    if not settings.client_events:
        raise _refused("client_events_off", "this app has client_events turned off")
    if name not in client.channels:
        raise _refused("not_subscribed", "a client event needs a channel that this socket has joined")
    if not (channel := app.channels[name]).kind.signed:
        raise _refused("public_client_event", "client events need a private or presence channel")
    if len(data.encode()) > settings.max_event_size:
        raise _refused("event_too_large", f"the event's data is over {settings.max_event_size} bytes")
    if refusal := app.policy.refusal(Action.PUBLISH, time.time()):
        raise Refused(refusal)
    if gateway.shedding.level(app.share) >= Shed.CLIENT_EVENTS:
        raise _refused("overloaded", "the server is overloaded and sheds client events")
    if client.user and not gateway.behind:
        check = Check(f"user:{len(app.id)}:{app.id}:{client.user.id}", settings.user_rate, app.policy.owner)
        decided = partial(_relay_if_allowed, client, event, name, data)
        gateway.hub.broker.limiter.take((check,), decided, app_id=app.id)
    else:
        gateway.hub.relay(client, channel, event, data)
        client.on_handled()


def _relay_if_allowed(client: Sender, event: str, name: str, data: str, verdict: Verdict) -> None:
    hub = client.gateway.hub
    if not verdict.allowed:
        message = f"this user's sockets are over their limit of {verdict.check.rate}"
        client.allowance.violate(client, hub.scheduler.now, "user_rate", message)
    elif name in client.channels:  # It may have closed while the limiter decided.
        hub.relay(client, client.app.channels[name], event, data)
    client.on_handled()


def _authorize(client: Sender, request: Subscribe) -> Member | None:
    name, data, user = request.channel, request.channel_data, client.user
    kind = names.kind_of(name)
    if name.startswith(names.USER_CHANNEL):
        if user is None or name != names.USER_CHANNEL + user.id:
            raise _refused("not_that_user", "only a socket signed in as that user may join", 401)
    elif kind.signed:
        text = f"{client.socket_id}:{name}"
        texts = [text, f"{text}:"] if not data else []
        if data and not names.is_channel(f"{name}:{data}"):  # Or that channel's signature would do.
            texts.insert(0, f"{text}:{data}")
        _check_auth(client, request.auth or "", texts or [f"{text}:{{...}}"])
    if not kind.presence:
        return None
    if data:
        member = inbound.member(data)
        _check_size(client, data.encode(), "channel_data")
        return member
    if user is None:
        raise Invalid("a presence channel needs channel_data, or a socket that has signed in")
    return user


def _check_auth(client: Sender, auth: str, texts: list[str]) -> None:
    policy = client.app.policy
    try:
        check_auth(auth, policy.settings.key, policy.secrets(time.time()), texts)
    except SignatureError as error:
        raise _refused(error.cause, str(error), 401) from None
    client.allowance.auth_by = 0.0


def _check_size(client: Sender, data: bytes, what: str) -> None:
    if len(data) > (limit := client.app.policy.settings.max_member_size):
        raise _refused("member_too_large", f"{what} is over max_member_size, {limit} bytes", 413)


def _refused(cause: str, message: str, status: int = 403) -> Refused:
    return Refused(Refusal(cause, message, status))
