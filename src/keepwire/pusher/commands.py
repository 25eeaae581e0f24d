"""What a client can ask for. A mistake gets an error message, and never closes the socket."""

import time
from collections.abc import Callable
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
from keepwire.pusher.steps import Refused, result_of
from keepwire.tenants.policy import Action, Refusal

_UNRECOVERABLE = Resume("", 0)  # No epoch is empty.


class _NotYet(Exception):
    pass


class Command:
    """The handling of one message."""

    __slots__ = ("_allowance", "_client", "_gateway", "_hub", "_retry", "_settings")

    def __init__(
        self, gateway: Gateway, client: Client, allowance: Allowance, retry: Callable[[], None]
    ) -> None:
        self._retry = retry
        self._gateway, self._client, self._allowance = gateway, client, allowance
        self._hub, self._settings = gateway.hub, client.app.policy.settings

    async def run(self, message: Message) -> bool:
        """False if nothing was done, and the message must be handled again when `retry` is called."""
        try:
            if message.event == "pusher:subscribe":
                await self._subscribe(inbound.data_of(message, inbound.SUBSCRIBE))
            elif message.event == "pusher:unsubscribe":
                self._unsubscribe(inbound.data_of(message, inbound.SUBSCRIBE).channel)
            elif message.event == "pusher:update_member":
                await self._update_member(inbound.data_of(message, inbound.SUBSCRIBE))
            elif message.event == "pusher:signin":
                await self._sign_in(inbound.data_of(message, inbound.SIGN_IN))
            elif message.event.startswith("client-"):
                await self._client_event(message.event, message.channel or "", inbound.data_as_text(message))
            else:
                raise Invalid(
                    f"unknown event {message.event[:200]!r}; a client's own must start with client-"
                )
        except Invalid as error:
            self._client.refuse("bad_message", str(error), channel=message.channel)
        except Refused as refused:
            self._client.refuse(refused.refusal.cause, refused.refusal.message, channel=message.channel)
        except _NotYet:
            return False
        return True

    async def _subscribe(self, request: Subscribe) -> None:
        client, name, resume, now = self._client, request.channel, request.resume, self._hub.scheduler.now
        try:
            names.check_channel(name)
            rule = client.app.policy.rule(name)
            rewind = rule.rewind if request.rewind is None else inbound.rewind(request.rewind)
            join = Join(client, name, self._authorize(request), resume, rewind if any(rewind) else None)
            if join.member and not self._hub.may_join(join, self._retry):
                raise _NotYet
            if name in client.channels:  # The Swift client can ask twice.
                self._allowance.charge_for(client, now, client.app.channels[name])
                self._hub.acknowledge_again(client, client.app.channels[name], resume)
                return
            if len(client.channels) >= (limit := self._settings.max_channels_per_connection):
                raise _refused("too_many_channels", f"a socket may have {limit} channels")
            if client.app.subscriptions >= self._settings.max_subscriptions:
                raise _refused("too_many_subscriptions", "this app has all of its max_subscriptions")
            if not client.app.may_grow:
                raise Refused(NO_MEMORY)
            if (resume or join.rewind) and not self._allowance.may_resume(client, now):
                join.resume = _UNRECOVERABLE
            await result_of(partial(self._hub.join, join))
        except Invalid as error:
            self._refuse_subscribe(name, Refusal("bad_subscribe", str(error), 400))
        except Refused as refused:
            self._refuse_subscribe(name, refused.refusal)

    def _unsubscribe(self, name: str) -> None:
        client = self._client
        if name in client.channels:
            self._allowance.charge_for(client, self._hub.scheduler.now, client.app.channels[name])
            self._hub.leave(client, name)

    async def _update_member(self, request: Subscribe) -> None:
        client, name = self._client, request.channel
        if client.channels.get(name) is None:
            raise _refused(
                "not_subscribed", "update_member needs a presence channel that this socket has joined"
            )
        if (member := self._authorize(request)) is None or member.id != client.channels[name]:
            raise _refused("not_that_user", "channel_data must name the user that this socket joined as", 401)
        if refusal := client.app.policy.refusal(Action.PUBLISH, time.time()):
            raise Refused(refusal)
        await result_of(partial(self._hub.broker.update_member, client.app, name, member))

    async def _sign_in(self, request: SignIn) -> None:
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
            return
        if not self._settings.watchlists:
            watchlist = []
        if len(watchlist) > MAX_WATCHLIST:
            client.refuse(
                "watchlist_too_long", f"only the first {MAX_WATCHLIST} of the watchlist count", 4302
            )
        await result_of(partial(self._hub.sign_in, client, user, tuple(watchlist[:MAX_WATCHLIST])))

    async def _client_event(self, event: str, name: str, data: str) -> None:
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
            verdict: Verdict = await result_of(
                partial(self._hub.broker.limiter.take, (check,), app_id=app.id)
            )
            if not verdict.allowed:
                message = f"this user's sockets are over their limit of {check.rate}"
                self._allowance.violate(client, self._hub.scheduler.now, "user_rate", message)
                return
        if name in client.channels:  # It may have closed while the limiter decided.
            self._hub.relay(client, app.channels[name], event, data)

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
