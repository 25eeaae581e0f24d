"""This node as Redis knows it: a name, a wire, and the calls that it makes under that name.

A name lasts as long as its wire. Whenever anything is in doubt the wire is dropped, and the node comes
back under a new name, states all that it holds, and buries the old one. So there is one way to recover,
and nothing that was sent on an old wire can disturb the new state.
"""

import asyncio
from functools import partial
from time import monotonic
from typing import Any

from keepwire.broker.redis import names, timings
from keepwire.broker.redis.leaves import Leaves
from keepwire.broker.redis.names import APP_SCRIPT, NODES, NODES_SCRIPT, app_keys
from keepwire.broker.redis.wire import Argument, Failed, Reply, Wire, settler
from keepwire.hub.hub import Hub
from keepwire.tenants.directory import Directory
from keepwire.tenants.policy import Refusal

LEASE_MS = round(timings.LEASE * 1000)
AWAY = Refusal("redis_away", "this node cannot reach Redis, or Redis refused; see the server's log", 503, 1)
_LARGE_READS = {"read", "look", "cached", "occupied"}


class Member:
    def __init__(self, hub: Hub, directory: Directory, db: int) -> None:
        self.hub = hub
        self.directory = directory
        self.db = db
        self.wire = Wire()
        self.name = ""
        self.era = ""  # Changes whenever Redis may have lost data.
        self.attached: set[str] = set()  # The apps in which this name has a page.
        self.topics: dict[bytes, tuple[str, str]] = {}  # Those subscribed, with their app and channel.
        self.due: dict[str, float] = {}  # When an app next needs a sweep.
        self.leaves = Leaves(hub.reactor)
        self.stated = False  # Whether Redis has, or is about to get, all that this node holds.
        self.synced = False  # Whether this node has caught up with Redis too.

    def topic(self, app: str, channel: str = "") -> str:
        return names.topic(self.db, app_keys(app), channel)

    def subscribe(self, app: str, channel: str = "") -> None:
        if (topic := self.topic(app, channel).encode()) not in self.topics:
            self.topics[topic] = app, channel
            self.wire.call(self.insist, "SUBSCRIBE", topic)

    def unsubscribe(self, app: str, channel: str) -> None:
        if self.topics.pop(topic := self.topic(app, channel).encode(), None):
            self.wire.call(self.insist, "UNSUBSCRIBE", topic)

    def attach(self, app: str) -> None:
        if app not in self.attached:
            self.attached.add(app)
            self.wire.call(self.insist, *self.nodes_command("attach", app))
            self.subscribe(app)
            self.run(self.insist, app, "attach")

    def insist(self, answer: Any) -> None:
        """The reply to a call that must not fail."""
        if isinstance(answer, Failed):
            self.wire.drop(str(answer))

    def run(self, reply: Reply, app: str, operation: str, *arguments: Argument, large: bool = False) -> None:
        """Runs an operation of app.lua, and sends the webhooks that it causes. See `Wire` for `large`."""
        policy = self.directory.by_id.get(app)
        delay = (
            int(self.hub.reactor.settings.webhook_leave_delay * 1000)
            if policy and policy.settings.webhooks
            else -1
        )
        options = self.name, delay, int(bool(policy and policy.settings.subscription_count))
        head = "EVALSHA", APP_SCRIPT.sha, 1, app_keys(app), self.topic(app), self.era
        large = large or operation in _LARGE_READS
        self.wire.call(partial(self._ran, reply, app), *head, *options, operation, *arguments, large=large)

    def ask(self, app: str, operation: str, *arguments: Argument) -> "asyncio.Future[Any]":
        future = asyncio.get_running_loop().create_future()
        self.run(settler(future), app, operation, *arguments)
        return future

    def nodes_command(self, operation: str, *arguments: Argument) -> tuple[Argument, ...]:
        return "EVALSHA", NODES_SCRIPT.sha, 1, NODES, operation, self.name, *arguments

    def renewal(self, *, burying: bool) -> tuple[Argument, ...]:
        return self.nodes_command("renew", LEASE_MS, int(burying))

    def _ran(self, reply: Reply, app: str, answer: Any) -> None:
        if isinstance(answer, Failed):
            reply(answer)
            return
        result, hooks, next_due, delayed = answer
        if delayed:
            self.leaves.add(app, delayed)
        if next_due >= 0:
            self.due[app] = min(monotonic() + next_due / 1000, self.due.get(app, float("inf")))
        if hooks and (policy := self.directory.by_id.get(app)):
            for name, channel, *more in hooks:
                event = {"name": name.decode(), "channel": channel.decode()}
                for each in more:
                    event |= (
                        {"subscription_count": each} if isinstance(each, int) else {"user_id": each.decode()}
                    )
                self.hub.hooks.emit(policy, event)
        reply(result)
