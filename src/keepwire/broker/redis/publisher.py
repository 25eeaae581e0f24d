"""Sends a publish to Redis."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

from keepwire.broker import idempotency
from keepwire.broker.redis import messages
from keepwire.broker.redis.names import PUBLISH_SCRIPT, app_keys, history_bounds
from keepwire.broker.redis.registration import AWAY, BEHIND, Registration
from keepwire.broker.redis.wire import Argument, Failed
from keepwire.hub.broker import Done, Event
from keepwire.hub.state import AppState
from keepwire.logs import log
from keepwire.protocol import outbound
from keepwire.protocol.names import CACHE_PREFIXES
from keepwire.settings.memory import MemoryParts


class Publisher:
    def __init__(self, redis: Registration, memory: MemoryParts, counters: Counter[str]) -> None:
        self._redis, self._sizes, self._counters = redis, (memory.cache, memory.keys), counters

    def publish(self, app: AppState, events: Sequence[Event], key: str | None, done: Done[bool]) -> None:
        redis, policy = self._redis, app.policy
        if not redis.available:
            done(AWAY)
            return
        if not (lane := redis.lanes[app.id]).has_room(sum([len(each.data) for each in events])):
            done(BEHIND)
            return
        rows: list[Argument] = []
        needs_script = bool(key) or len(events) != 1
        for event in events:
            rule = policy.rule(event.channel)
            count, age = history_bounds(rule)
            cached = event.channel.startswith(CACHE_PREFIXES)
            ttl = max(1, int(policy.settings.cache_ttl * 1000)) if cached else 0
            payload = outbound.event(event.name, event.channel, event.data)
            rows += event.channel, event.name, event.sender or "", payload, count, age, ttl
            rows.append(int(rule.cache_by_name))
            needs_script |= bool(count or ttl)
        answered = partial(self._answered, needs_script, events, done)
        if needs_script:
            head = "EVALSHA", PUBLISH_SCRIPT.sha, 1, app_keys(app.id), redis.topic(app.id), redis.era
            digest = idempotency.digest(app.id, key).hex() if key else ""
            lane.call(answered, *head, digest, policy.history_size, *self._sizes, *rows)
        else:
            # As publish.lua does: an event without a number ends the channel's epoch, if it has one.
            lane.call(redis.drop_on_failure, "DEL", f"{app_keys(app.id)}head:{event.channel}")
            message = messages.encode(messages.Plain(event.name, event.sender or "", payload.decode()))
            lane.call(answered, "PUBLISH", redis.topic(app.id, event.channel), message)

    def _answered(self, by_script: bool, events: Sequence[Event], done: Done[bool], answer: Any) -> None:
        """The script answers whether the key was new."""
        if isinstance(answer, list):
            answer, keys, cached, positions = answer
            for at, epoch, seq in positions:
                events[at].position = outbound.Position(epoch.decode(), seq)
            self._counters["idempotency_evictions"] += keys
            self._counters["cache_evictions"] += cached
        if isinstance(answer, Failed):
            log.occasionally("Redis did not take a publish", error=str(answer))
            done(AWAY)
        else:
            done(not by_script or bool(answer))
