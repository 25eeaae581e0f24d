"""This node as Redis knows it: a name, a wire, and the calls that it makes under that name.

A name lasts as long as its wire. Whenever anything is in doubt, the node drops the wire and connects
again under a new name. It registers all its channels, members and users under that name, and then removes
what the old name had registered. So there is one way to recover, and nothing that was sent on an old wire
can disturb the new state.
"""

import asyncio
from functools import partial
from time import monotonic
from typing import Any

from keepwire.broker.redis import names, timings
from keepwire.broker.redis.lanes import Lanes
from keepwire.broker.redis.leaves import Leaves
from keepwire.broker.redis.names import APP_SCRIPT, NODES, NODES_SCRIPT, app_keys
from keepwire.broker.redis.wire import Argument, Failed, Reply, Wire, settler
from keepwire.hub.broker import Hooks
from keepwire.limits.budget import Budget
from keepwire.net.scheduler import Scheduler
from keepwire.settings.server import Settings
from keepwire.tenants.directory import Directory
from keepwire.tenants.policy import Refusal

LEASE_MS = round(timings.LEASE * 1000)
AWAY = Refusal("redis_away", "this node cannot reach Redis, or Redis refused; see the server's log", 503, 1)
BEHIND = Refusal("redis_behind", "too much of this account's traffic is waiting for Redis", 503, 1)
_RELEASES_AT_ONCE = 100
_LARGE_READS = {"read", "member_ids", "member_infos", "cached", "occupied"}


def entry(channel: str, user_id: str | None = None) -> str:
    """What a node registers for its subscribers of a channel, or for one member. See presence.lua."""
    return f"o{channel}" if user_id is None else f"m{channel}\n{user_id}"


class Registration:
    def __init__(
        self,
        node: str,
        db: int,
        settings: Settings,
        directory: Directory,
        hooks: Hooks,
        scheduler: Scheduler,
    ) -> None:
        self.node = node  # MACHINE/worker-N, which each of its names starts with.
        self.own_topic = names.topic(db, NODES, node)
        self.budget: Budget[str] = Budget(settings.memory.redis)
        self.name = ""
        self.era = ""  # Changes whenever Redis may have lost data.
        self.due: dict[str, float] = {}  # When an app next needs a sweep.
        self.leaves = Leaves(scheduler.counters)
        # Entries that ended while Redis was away, by app. They are at most all that were registered.
        self.unreported: set[tuple[str, str]] = set()
        self.registered = False  # Whether Redis has, or is about to get, all of this node's entries.
        self.synced = False  # Whether this node has caught up with Redis too.
        self._db = db
        self._leave_delay_ms = int(settings.webhook_leave_delay * 1000)
        self._directory = directory
        self._hooks = hooks
        self._scheduler = scheduler
        self.use(Wire())

    def use(self, wire: Wire) -> None:
        self.wire, self.lanes = wire, Lanes(wire, self._scheduler, self.budget, self._directory.owner_of)
        self.postponed: dict[tuple[str, str], int] | None = None  # Entries that fall while it registers.
        self.attached: set[str] = set()  # The apps in which this name may register entries.
        self.topics: dict[bytes, tuple[str, str]] = {}  # Those subscribed, with their app and channel.

    @property
    def available(self) -> bool:
        return self.synced and self.wire.open

    def topic(self, app_id: str, channel: str = "") -> str:
        return names.topic(self._db, app_keys(app_id), channel)

    def subscribe(self, app_id: str, channel: str = "") -> None:
        if (topic := self.topic(app_id, channel).encode()) not in self.topics:
            self.topics[topic] = app_id, channel
            self.lanes[app_id].call(self.drop_on_failure, "SUBSCRIBE", topic)

    def unsubscribe(self, app_id: str, channel: str) -> None:
        if self.topics.pop(topic := self.topic(app_id, channel).encode(), None):
            self.lanes[app_id].call(self.drop_on_failure, "UNSUBSCRIBE", topic)

    def attach(self, app_id: str) -> None:
        if app_id not in self.attached:
            self.attached.add(app_id)
            self.lanes[app_id].call(self.drop_on_failure, *self.nodes_command("attach", app_id))
            self.subscribe(app_id)
            self.run(self.drop_on_failure, app_id, "attach")

    def release(self, app_id: str, counts: dict[str, int]) -> None:
        """Lowers entries to these counts."""

        def released(answer: Any) -> None:
            self.drop_on_failure(answer)
            if isinstance(answer, Failed):
                self._note_ended(app_id, counts)

        if self.registered and app_id in self.attached:
            self.run(released, app_id, "release", *(part for pair in counts.items() for part in pair))
        else:
            self._note_ended(app_id, counts)
            if self.postponed is not None:
                self.postponed |= {(app_id, each): count for each, count in counts.items()}

    async def release_postponed(self) -> None:
        """Ends the registering. It may have sent these entries before they fell."""
        while self.postponed:
            for _ in range(min(len(self.postponed), _RELEASES_AT_ONCE)):
                (app_id, each), count = self.postponed.popitem()
                self.run(self.drop_on_failure, app_id, "release", each, count)
            await self.lanes.settle()
        self.postponed, self.registered = None, True

    def _note_ended(self, app_id: str, counts: dict[str, int]) -> None:
        """Users have no webhooks, so nothing is owed for them."""
        self.unreported.update(
            (app_id, each) for each, count in counts.items() if not count and each[0] != "u"
        )

    def drop_on_failure(self, answer: Any) -> None:
        """The reply to a call after whose failure this node and Redis might disagree."""
        if isinstance(answer, Failed):
            self.wire.drop(str(answer))

    def run(
        self, reply: Reply, app_id: str, operation: str, *arguments: Argument, large: bool = False
    ) -> None:
        """Runs an operation of app.lua, and sends the webhooks that it causes. See `Lane` for `large`."""
        policy = self._directory.by_identity.get(app_id)
        delay = self._leave_delay_ms if policy and policy.settings.webhooks else -1
        options = self.name, delay, int(bool(policy and policy.settings.subscription_count))
        head = "EVALSHA", APP_SCRIPT.sha, 1, app_keys(app_id), self.topic(app_id), self.era
        large = large or operation in _LARGE_READS
        self.lanes[app_id].call(
            partial(self._ran, reply, app_id), *head, *options, operation, *arguments, large=large
        )

    def ask(self, app_id: str, operation: str, *arguments: Argument) -> "asyncio.Future[Any]":
        future = asyncio.get_running_loop().create_future()
        self.run(settler(future), app_id, operation, *arguments)
        return future

    def nodes_command(self, operation: str, *arguments: Argument) -> tuple[Argument, ...]:
        return "EVALSHA", NODES_SCRIPT.sha, 1, NODES, operation, self.name, *arguments

    def renewal(self, *, reaping: bool) -> tuple[Argument, ...]:
        return self.nodes_command("renew", LEASE_MS, int(reaping))

    def _ran(self, reply: Reply, app_id: str, answer: Any) -> None:
        if isinstance(answer, Failed):
            reply(answer)
            return
        result, hooks, next_due, delayed = answer
        if delayed:
            self.leaves.add(app_id, delayed)
        if next_due >= 0:
            self.due[app_id] = min(monotonic() + next_due / 1000, self.due.get(app_id, float("inf")))
        if hooks and (policy := self._directory.by_identity.get(app_id)):
            for name, channel, *more in hooks:
                event = {"name": name.decode(), "channel": channel.decode()}
                for each in more:
                    event |= (
                        {"subscription_count": each} if isinstance(each, int) else {"user_id": each.decode()}
                    )
                self._hooks.emit(policy, event)
        reply(result)
