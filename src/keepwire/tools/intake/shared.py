"""Series and rates in Redis, so that several nodes keep to one budget. It needs the extra `redis`.

A node asks only about series that it does not know, and tells of the others once in five minutes. While
Redis is away, each node applies the budget to the series that it knows itself.
"""

import asyncio
import time
from collections.abc import Iterator

from keepwire.broker.redis.limiter import SharedWindows
from keepwire.broker.redis.names import LIMIT_SCRIPT, app_keys
from keepwire.broker.redis.wire import Dialer, Failed, Script, Wire
from keepwire.limits.window import SlidingWindows
from keepwire.logs import log
from keepwire.tools.intake.ledger import Budget, Ledger
from keepwire.tools.intake.series import LIFETIME, PERIOD

_REDIAL_EVERY = 0.5
_CATCH_UP_EVERY = 1.0
_BATCH = 2000
_CAUSES = {ord("y"): None, ord("a"): "max_series", ord("d"): "max_new_series"}

# KEYS: the series (id -> period last seen), today's count of new ones, the seed.
# ARGV: what to do, this period, our seed, the two limits, and ids of 8 bytes each, end to end.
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
local answers = {{}}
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
            else new = new + 1 end
        end
        if answer == 'y' then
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

    async def catch_up(self, identity: str, ledger: Ledger) -> None:
        """Learns the cluster's counts, and its seed, without which nodes' ids would differ."""
        if time.monotonic() < ledger.shared_at + _CATCH_UP_EVERY and ledger.shared:
            return
        answer = await self._run("look", identity, ledger, b"")
        if answer and answer[0] != ledger.series.seed:
            ledger.series.reseed(answer[0])
            ledger.barred.clear()
            ledger.waiting.clear()

    async def admit(
        self, identity: str, ledger: Ledger, ids: list[int], budget: Budget
    ) -> list[str | None] | None:
        """For each id, why it may not pass. None if Redis could not say."""
        causes: list[str | None] = []
        for batch in _batches(ids):
            answer = await self._run("admit", identity, ledger, batch, budget)
            if not answer or answer[0] != ledger.series.seed:
                return None
            causes += map(_CAUSES.__getitem__, answer[1])
        return causes

    async def renew(self, identity: str, ledger: Ledger, ids: list[int]) -> None:
        for batch in _batches(ids):
            await self._run("renew", identity, ledger, batch)

    async def forget(self, identity: str, ledger: Ledger, ids: list[int]) -> None:
        for batch in _batches(ids):
            await self._run("forget", identity, ledger, batch)

    async def _run(
        self, action: str, identity: str, ledger: Ledger, ids: bytes, budget: Budget | None = None
    ) -> tuple[int, bytes] | None:
        series, prefix = ledger.series, f"{app_keys(identity)}intake"
        keys = f"{prefix}:series", f"{prefix}:new:{series.day}", f"{prefix}:seed"
        arguments = action, series.period, str(series.seed), *(budget or (0, 0)), ids
        try:
            answer = await self._wire.ask("EVALSHA", _SCRIPT.sha, len(keys), *keys, *arguments)
        except Failed as error:
            if str(error).startswith(("NOSCRIPT", "READONLY")):  # Dialling again puts either right.
                self._wire.drop(str(error))
            self.failures += 1
            ledger.shared = None
            return None
        seed, was_empty, active, new, answers = answer
        # Redis has lost our series, has missed some, or may be a replica that lagged.
        if was_empty or ledger.shared is None or ledger.shared_at < self._dialled_at:
            series.renew_all()
        ledger.shared, ledger.shared_at = (active, new), time.monotonic()
        return int(seed), answers


def _batches(ids: list[int]) -> Iterator[bytes]:
    for start in range(0, len(ids), _BATCH):
        yield b"".join([each.to_bytes(8) for each in ids[start : start + _BATCH]])
