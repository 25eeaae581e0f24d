"""Series, streams and rates in Redis, so that several nodes keep to one budget. It needs the extra `redis`.

A node asks only about series that it does not know, and tells of the others once in five minutes. While
Redis is away, each node applies the budget to the series that it knows itself.
"""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import msgspec

from keepwire.broker.redis.limiter import SharedWindows
from keepwire.broker.redis.names import LIMIT_SCRIPT, app_keys
from keepwire.broker.redis.wire import Dialer, Failed, Script, Wire
from keepwire.limits.window import SlidingWindows
from keepwire.logs import log
from keepwire.tenants.policy import AppPolicy
from keepwire.tools.intake.agents import Agent
from keepwire.tools.intake.budgets import Room
from keepwire.tools.intake.ledger import Ledger
from keepwire.tools.intake.series import LIFETIME, PERIOD
from keepwire.tools.intake.tracker import Tracker

_REDIAL_EVERY = 0.5
_CATCH_UP_EVERY = 1.0
_BATCH = 2000
_NO_ROOM = Room(0, 0)
_AGENTS_KEPT = 30 * 86400

# KEYS: the series (id -> period last seen), today's count of new ones, the seed.
# ARGV: what to do, this period, our seed, the two limits, ids of 8 bytes each end to end, the account's room.
# For each id it answers y (known) or n (new), or else a, d or s for the limit that refuses it.
_SCRIPT = Script(f"""
local action, period, ids = ARGV[1], tonumber(ARGV[2]), ARGV[6]
local oldest = period - {LIFETIME}
local fresh = redis.call('SET', KEYS[3], ARGV[3], 'NX') and 1 or 0
local seed = redis.call('GET', KEYS[3])
local expired = redis.call('ZCOUNT', KEYS[1], '-inf', oldest - 1)
if expired > 0 then redis.call('ZREMRANGEBYRANK', KEYS[1], 0, math.min(expired, {2 * _BATCH}) - 1) end
-- Series that were last seen by a clock far ahead of ours start ageing now.
for _, id in ipairs(redis.call('ZRANGEBYSCORE', KEYS[1], period + 2, '+inf', 'LIMIT', 0, {_BATCH})) do
    redis.call('ZADD', KEYS[1], period, id)
end
local active = redis.call('ZCOUNT', KEYS[1], oldest, '+inf')
local new = tonumber(redis.call('GET', KEYS[2]) or 0)
local answers, spare = {{}}, tonumber(ARGV[7])
for at = 1, seed == ARGV[3] and #ids or 0, 8 do
    local id, answer = ids:sub(at, at + 7), 'y'
    local known = tonumber(redis.call('ZSCORE', KEYS[1], id) or -1) >= oldest
    if action == 'forget' then
        redis.call('ZREM', KEYS[1], id)
        if known then active = active - 1 end
    else
        if action == 'admit' and not known then
            if active >= tonumber(ARGV[4]) then answer = 'a'
            elseif new >= tonumber(ARGV[5]) then answer = 'd'
            elseif spare <= 0 then answer = 's'
            else answer, new, spare = 'n', new + 1, spare - 1 end
        end
        if answer == 'y' or answer == 'n' then
            redis.call('ZADD', KEYS[1], period, id)
            if not known then active = active + 1 end
        end
    end
    answers[#answers + 1] = answer
end
if action == 'admit' then redis.call('SET', KEYS[2], new, 'EX', 2 * 86400) end
redis.call('EXPIRE', KEYS[1], {(LIFETIME + 2) * PERIOD})
redis.call('EXPIRE', KEYS[3], 2 * 86400)
return {{seed, fresh, active, new, table.concat(answers)}}
""")


class Shared:
    def __init__(self, url: str) -> None:
        self.failures = 0
        self._dialer = Dialer(url, LIMIT_SCRIPT, _SCRIPT)
        self._wire = Wire()
        self._dialled_at = 0.0
        self.limiter = SharedWindows(lambda _: self._wire, SlidingWindows())

    @property
    def connected(self) -> bool:
        return self._wire.open

    async def connect(self) -> None:
        try:
            self._wire = await self._dialer.dial()
            self._dialled_at = time.monotonic()
        except Failed as error:
            log.occasionally("series and rates are not shared while Redis is away", cause=str(error))

    async def stay_connected(self) -> None:
        while True:
            await asyncio.sleep(_REDIAL_EVERY)
            if not self.connected:
                await self.connect()

    async def catch_up(self, policy: AppPolicy, tracker: Tracker) -> None:
        """Learns the cluster's counts, and its seed, without which nodes' ids would differ."""
        if time.monotonic() < tracker.shared_at + _CATCH_UP_EVERY and tracker.shared:
            return
        answer = await self._run("look", policy, tracker, [])
        if answer and answer[0] != tracker.known.seed:
            tracker.known.reseed(answer[0])
            tracker.forget_verdicts()

    async def admit(
        self, policy: AppPolicy, tracker: Tracker, ids: list[int], room: Room
    ) -> tuple[dict[int, bool], int] | None:
        """For each id that may not pass, whether a daily budget says so; and how many are new to the cluster.

        None if Redis could not say.
        """
        refused: dict[int, bool] = {}
        new = 0
        for batch in _batches(ids):
            answer = await self._run("admit", policy, tracker, batch, room._replace(spare=room.spare - new))
            if not answer or answer[0] != tracker.known.seed:
                return None
            new += answer[1].count(b"n")
            is_daily = {ord("a"): False, ord("d"): True, ord("s"): room.spare_is_daily}
            refused |= {
                each: is_daily[code] for each, code in zip(batch, answer[1], strict=True) if code in is_daily
            }
            await self._tell_account(policy, tracker, [each for each in batch if each not in refused])
        return refused, new

    async def renew(self, policy: AppPolicy, tracker: Tracker, ids: list[int]) -> None:
        for batch in _batches(ids):
            await self._run("renew", policy, tracker, batch)
            await self._tell_account(policy, tracker, batch)

    async def forget(self, policy: AppPolicy, tracker: Tracker, ids: list[int]) -> None:
        for batch in _batches(ids):
            await self._run("forget", policy, tracker, batch)

    async def streams_of_account(
        self, policy: AppPolicy, tracker: Tracker, seen: Sequence[int] = ()
    ) -> int | None:
        """How many are active, once `seen` are. An app's seed is in its ids, so the account needs none."""
        prefix = f"kw:{{:account:{quote(policy.quota.identity, safe='')}}}:intake:streams"
        answer = await self._call("renew", prefix, tracker, 0, seen, _NO_ROOM)
        return int(answer[2]) if answer else None

    async def exchange_agents(self, identity: str, ledger: Ledger, tokens: Sequence[str]) -> None:
        """Learns what other nodes have seen of these tokens, and tells them what this one has."""
        key = f"{app_keys(identity)}intake:agents"
        with suppress(Failed, msgspec.DecodeError):
            theirs = await self._wire.ask("HGETALL", key)
            pairs = (
                theirs.items() if isinstance(theirs, dict) else zip(theirs[::2], theirs[1::2], strict=True)
            )
            stored = {token.decode(): text for token, text in pairs}
            for token in stored.keys() - set(tokens):
                await self._wire.ask("HDEL", key, token)
            for token in tokens:
                if token in stored:
                    ledger.agents[token].merge(msgspec.json.decode(stored[token], type=Agent))
                if token in ledger.agents and (
                    text := msgspec.json.encode(ledger.agents[token])
                ) != stored.get(token):
                    await self._wire.ask("HSET", key, token, text)
            await self._wire.ask("EXPIRE", key, _AGENTS_KEPT)

    async def _tell_account(self, policy: AppPolicy, tracker: Tracker, ids: list[int]) -> None:
        if ids and tracker.kind == "streams" and policy.quota.account:
            await self.streams_of_account(policy, tracker, ids)

    async def _run(
        self, action: str, policy: AppPolicy, tracker: Tracker, ids: list[int], room: Room = _NO_ROOM
    ) -> tuple[int, bytes] | None:
        prefix = f"{app_keys(policy.identity)}intake{'' if tracker.kind == 'series' else ':streams'}"
        answer = await self._call(action, prefix, tracker, tracker.known.seed, ids, room)
        if not answer:
            return None
        seed, was_empty, active, new, answers = answer
        # Redis has lost our ids, has missed some, or may be a replica that lagged.
        if was_empty or tracker.shared is None or tracker.shared_at < self._dialled_at:
            tracker.known.renew_all()
        tracker.shared, tracker.shared_at = (active, new), time.monotonic()
        return int(seed), answers

    async def _call(
        self, action: str, prefix: str, tracker: Tracker, seed: int, ids: Sequence[int], room: Room
    ) -> Any:
        known, joined = tracker.known, b"".join([each.to_bytes(8) for each in ids])
        keys = f"{prefix}:{tracker.kind}", f"{prefix}:new:{known.day}", f"{prefix}:seed"
        arguments = action, known.period, str(seed), room.active, room.new_a_day, joined, room.spare
        try:
            return await self._wire.ask("EVALSHA", _SCRIPT.sha, len(keys), *keys, *arguments)
        except Failed as error:
            if str(error).startswith(("NOSCRIPT", "READONLY")):  # Dialling again puts either right.
                self._wire.drop(str(error))
            self.failures += 1
            tracker.shared = None
            return None


def _batches(ids: list[int]) -> Iterator[list[int]]:
    return (ids[start : start + _BATCH] for start in range(0, len(ids), _BATCH))
