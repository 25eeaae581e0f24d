"""What a client can ask for. A mistake gets an error message, and never closes the socket."""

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

    __slots__ = ("allowance",)
    allowance: Allowance

    def on_handled(self) -> None:
        raise NotImplementedError

    def retry(self) -> None:
        raise NotImplementedError


class Command:
    """The handling of one message. Each way through it ends with one call of `_end`, or raises."""

    __slots__ = ("_allowance", "_client", "_gateway", "_hub", "_message", "_name", "_settings")

    def __init__(self, gateway: Gateway, client: Sender, message: Message) -> None:
        self._gateway, self._client, self._allowance, self._message = (
            gateway,
            client,
            client.allowance,
            message,
        )
        self._hub, self._settings = gateway.hub, client.app.policy.settings

    def start(self) -> bool:
        """False if nothing was done, and the message must be handled again after the sender's `retry`."""
        message = self._message
        try:
            if message.event == "pusher:subscribe":
                return self._subscribe(inbound.data_of(message, inbound.SUBSCRIBE))
            if message.event.startswith("client-"):
                self._client_event(message.event, message.channel or "", inbound.data_as_text(message))
            elif message.event == "pusher:unsubscribe":
                self._unsubscribe(inbound.data_of(message, inbound.SUBSCRIBE).channel)
            elif message.event == "pusher:update_member":
                self._update_member(inbound.data_of(message, inbound.SUBSCRIBE))
            elif message.event == "pusher:signin":
                self._sign_in(inbound.data_of(message, inbound.SIGN_IN))
            else:
                raise Invalid(
                    f"unknown event {message.event[:200]!r}; a client's own must start with client-"
                )
        except Invalid as error:
            self._end(Refusal("bad_message", str(error), 400))
        except Refused as refused:
            self._end(refused.refusal)
        return True

    def _end(self, result: object = None) -> None:
        if type(result) is Refusal:
            self._client.refuse(result.cause, result.message, channel=self._message.channel)
        self._client.on_handled()

    def _subscribe(self, request: Subscribe) -> bool:
        client, resume, now = self._client, request.resume, self._hub.scheduler.now
        self._name = name = request.channel
        try:
            names.check_channel(name)
            rule = client.app.policy.rule(name)
            rewind = rule.rewind if request.rewind is None else inbound.rewind(request.rewind)
            join = Join(client, name, self._authorize(request), resume, rewind if any(rewind) else None)
            if join.member and not self._hub.may_join(join, client.retry):
                return False
            if name in client.channels:  # The Swift client can ask twice.
                self._allowance.charge_for(client, now, client.app.channels[name])
                self._hub.acknowledge_again(client, client.app.channels[name], resume)
                self._end()
                return True
            if len(client.channels) >= (limit := self._settings.max_channels_per_connection):
                raise _refused("too_many_channels", f"a socket may have {limit} channels")
            if client.app.subscriptions >= self._settings.max_subscriptions:
                raise _refused("too_many_subscriptions", "this app has all of its max_subscriptions")
            if not client.app.may_grow:
                raise Refused(NO_MEMORY)
            if (resume or join.rewind) and not self._allowance.may_resume(client, now):
                join.resume = _UNRECOVERABLE
        except Invalid as error:
            self._end_subscribe(Refusal("bad_subscribe", str(error), 400))
        except Refused as refused:
            self._end_subscribe(refused.refusal)
        else:
            self._hub.join(join, self._end_subscribe)
        return True

    def _end_subscribe(self, refusal: Refusal | None) -> None:
        if refusal:
            self._refuse_subscribe(self._name, refusal)
        self._client.on_handled()

    def _unsubscribe(self, name: str) -> None:
        client = self._client
        if name in client.channels:
            self._allowance.charge_for(client, self._hub.scheduler.now, client.app.channels[name])
            self._hub.leave(client, name)
        self._end()

    def _update_member(self, request: Subscribe) -> None:
        client, name = self._client, request.channel
        if client.channels.get(name) is None:
            raise _refused(
                "not_subscribed", "update_member needs a presence channel that this socket has joined"
            )
        if (member := self._authorize(request)) is None or member.id != client.channels[name]:
            raise _refused("not_that_user", "channel_data must name the user that this socket joined as", 401)
        if refusal := client.app.policy.refusal(Action.PUBLISH, time.time()):
            raise Refused(refusal)
        self._hub.broker.update_member(client.app, name, member, self._end)

    def _sign_in(self, request: SignIn) -> None:
        client = self._client
        self._check_auth(request.auth, [f"{client.socket_id}::user::{request.user_data}"])
        user, watchlist, data = inbound.user(request.user_data)
        self._check_size(user.info, "user_info")
        if client.user and client.user.id != user.id:
            raise _refused("already_signed_in", "this socket has signed in as another user")
        if not client.user and not client.app.may_grow:
            raise Refused(NO_MEMORY)
        client.link.send(outbound.signed_in(data))
        if client.user:
            self._end()
            return
        if not self._settings.watchlists:
            watchlist = []
        if len(watchlist) > MAX_WATCHLIST:
            client.refuse(
                "watchlist_too_long", f"only the first {MAX_WATCHLIST} of the watchlist count", 4302
            )
        self._hub.sign_in(client, user, tuple(watchlist[:MAX_WATCHLIST]), self._end)

    def _client_event(self, event: str, name: str, data: str) -> None:
        client, app, settings = self._client, self._client.app, self._settings
        names.check_event(event)
        if not settings.client_events:
            raise _refused("client_events_off", "this app has client_events turned off")
        if name not in client.channels:
            raise _refused("not_subscribed", "a client event needs a channel that this socket has joined")
        if not app.channels[name].kind.signed:
            raise _refused("public_client_event", "client events need a private or presence channel")
        if len(data.encode()) > settings.max_event_size:
            raise _refused("event_too_large", f"the event's data is over {settings.max_event_size} bytes")
        if refusal := app.policy.refusal(Action.PUBLISH, time.time()):
            raise Refused(refusal)
        if self._gateway.shedding.level(app.share) >= Shed.CLIENT_EVENTS:
            raise _refused("overloaded", "the server is overloaded and sheds client events")
        if client.user and not self._gateway.behind:
            check = Check(
                f"user:{len(app.id)}:{app.id}:{client.user.id}", settings.user_rate, app.policy.owner
            )
            self._hub.broker.limiter.take(
                (check,), partial(self._relay_if_allowed, name, data), app_id=app.id
            )
        else:
            self._hub.relay(client, app.channels[name], event, data)
            self._end()

    def _relay_if_allowed(self, name: str, data: str, verdict: Verdict) -> None:
        client = self._client
        if not verdict.allowed:
            message = f"this user's sockets are over their limit of {verdict.check.rate}"
            self._allowance.violate(client, self._hub.scheduler.now, "user_rate", message)
        elif name in client.channels:  # It may have closed while the limiter decided.
            self._hub.relay(client, client.app.channels[name], self._message.event, data)
        self._end()

    def _refuse_subscribe(self, name: str, refusal: Refusal) -> None:
        """The first message reaches the connection's handlers, the second the channel's."""
        name = name[: names.MAX_NAME + 1]
        self._client.refuse(refusal.cause, f"cannot subscribe to {name}: {refusal.message}", channel=name)
        kind = {400: "InvalidRequest", 401: "AuthError"}.get(refusal.status, "LimitReached")
        self._client.link.send(outbound.subscription_error(name, kind, refusal.message, refusal.status))

    def _authorize(self, request: Subscribe) -> Member | None:
        name, data, user = request.channel, request.channel_data, self._client.user
        kind = names.kind_of(name)
        if name.startswith(names.USER_CHANNEL):
            if user is None or name != names.USER_CHANNEL + user.id:
                raise _refused("not_that_user", "only a socket signed in as that user may join", 401)
        elif kind.signed:
            text = f"{self._client.socket_id}:{name}"
            texts = [text, f"{text}:"] if not data else []
            if data and not names.is_channel(f"{name}:{data}"):  # Or that channel's signature would do.
                texts.insert(0, f"{text}:{data}")
            self._check_auth(request.auth or "", texts or [f"{text}:{{...}}"])
        if not kind.presence:
            return None
        if data:
            member = inbound.member(data)
            self._check_size(data.encode(), "channel_data")
            return member
        if user is None:
            raise Invalid("a presence channel needs channel_data, or a socket that has signed in")
        return user

    def _check_auth(self, auth: str, texts: list[str]) -> None:
        try:
            check_auth(auth, self._settings.key, self._client.app.policy.secrets(time.time()), texts)
        except SignatureError as error:
            raise _refused(error.cause, str(error), 401) from None
        self._allowance.auth_by = 0.0

    def _check_size(self, data: bytes, what: str) -> None:
        if len(data) > (limit := self._settings.max_member_size):
            raise _refused("member_too_large", f"{what} is over max_member_size, {limit} bytes", 413)


def _refused(cause: str, message: str, status: int = 403) -> Refused:
    return Refused(Refusal(cause, message, status))
