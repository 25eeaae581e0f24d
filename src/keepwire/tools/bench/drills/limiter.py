"""Checks a rate limit of N per window: never more than N pass, and none is refused before N have passed.

We know only that the server counted each request at some time between its sending and its answer. A fault
is reported only if it holds whichever times those were, so a slow network or a busy tester cannot cause one.
"""

import asyncio
import time
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, closing
from heapq import heappop, heappush
from typing import NamedTuple

from keepwire.limits.rate import Rate
from keepwire.tools.bench.api import Answer, Api
from keepwire.tools.bench.drills.agent import Agent
from keepwire.tools.bench.drills.base import CannotRun, Drill, Setup
from keepwire.tools.bench.drills.calls import excerpt, retry_after, succeeded
from keepwire.tools.bench.drills.traffic import SMALL_EVENT
from keepwire.tools.bench.drills.verdict import Verdict
from keepwire.tools.bench.load import sleep_until

_REFUSALS = (429, 503)
_EXCESS = 5  # The flood is this many times the configured rate.
_MAX_PACE = 5000
_MAX_REQUESTS = 500_000  # Each is kept until the verdict.
_FLOOD = 1.2  # The length of a flood, in windows.
_TRIAL = 3.5  # In windows. The half shifts each trial relative to windows that are aligned to the clock.
_CLOCK_ERROR = 0.01


class Attempt(NamedTuple):
    sent: float
    answered: float
    answer: Answer


async def run(setup: Setup, verdict: Verdict) -> None:
    assert setup.rate
    rate = setup.rate
    trials = int(setup.seconds / (_TRIAL * rate.seconds)) if setup.seconds else 2
    if not trials:
        raise CannotRun(f"a limit of {rate} needs a --duration of {_TRIAL * rate.seconds:g}s or more")
    if _EXCESS * rate.limit / rate.seconds > _MAX_PACE:
        raise CannotRun(f"it tries limits of up to {_MAX_PACE // _EXCESS}/s")
    if trials * _FLOOD * _EXCESS * rate.limit > _MAX_REQUESTS:
        raise CannotRun(f"it sends at most {_MAX_REQUESTS:,} requests; lower --duration or the limit")
    async with AsyncExitStack() as stack:
        if setup.token:
            agent = await stack.enter_async_context(Agent(setup))
            probe = _Probe(rate, lambda: agent.write(agent.batch([0])))
        else:
            api = stack.enter_context(closing(Api(setup.target, setup.timeout)))
            probe = _Probe(rate, lambda: api.request("POST", "events", SMALL_EVENT))
        start = time.monotonic()
        for trial in range(trials):
            await probe.trial(start + trial * _TRIAL * rate.seconds)
        _judge_shape(probe.attempts, rate, verdict)
        await _judge_retry_after(probe, verdict)


class _Probe:
    def __init__(self, rate: Rate, request: Callable[[], Awaitable[Answer]]) -> None:
        self.rate, self._request = rate, request
        self.attempts: list[Attempt] = []

    async def ask(self) -> Answer:
        sent = time.monotonic()
        answer = await self._request()
        self.attempts.append(Attempt(sent, time.monotonic(), answer))
        return answer

    async def trial(self, start: float) -> None:
        """One request opens a window. A flood then begins just before that window ends."""
        limit, window = self.rate
        await sleep_until(start)
        if not succeeded(first := await self.ask()) and first.status not in _REFUSALS:
            raise CannotRun(f"a single request failed: {first.cause} ({excerpt(first)})")
        async with asyncio.TaskGroup() as flood:
            for turn in range(round(_FLOOD * _EXCESS * limit)):
                await sleep_until(start + window * (0.8 + turn / (_EXCESS * limit)))
                flood.create_task(self.ask())


def most_in_a_window(attempts: Sequence[Attempt], window: float) -> int:
    """The largest number of requests that certainly passed within one window."""
    passed = [each for each in attempts if succeeded(each.answer)]
    most, span = 0, window * (1 - _CLOCK_ERROR)
    inside: list[float] = []
    for each in sorted(passed, key=lambda each: each.answered):
        heappush(inside, each.sent)
        while inside and inside[0] <= each.answered - span:
            heappop(inside)
        most = max(most, len(inside))
    return most


def fewest_before_a_refusal(attempts: Sequence[Attempt], window: float) -> int | None:
    """For each refusal, the most requests that can have passed in the window before it. Returns the least."""
    counted = [each for each in attempts if each.answer.status not in _REFUSALS]
    sent, answered = sorted(each.sent for each in counted), sorted(each.answered for each in counted)
    span, begun = window * (1 + _CLOCK_ERROR), min(each.sent for each in attempts)
    return min(
        (
            bisect_right(sent, each.answered) - bisect_left(answered, each.sent - span)
            for each in attempts
            if each.answer.status in _REFUSALS and each.sent >= begun + window  # Earlier traffic is unknown.
        ),
        default=None,
    )


def _judge_shape(attempts: list[Attempt], rate: Rate, verdict: Verdict) -> None:
    limit, window = rate
    most, fewest = most_in_a_window(attempts, window), fewest_before_a_refusal(attempts, window)
    answers = Counter(each.answer.cause for each in attempts)
    verdict.check(
        all(succeeded(each.answer) or each.answer.status in _REFUSALS for each in attempts),
        "The answers were " + ", ".join(f"{times:,} x {cause}" for cause, times in answers.most_common()),
    )
    if fewest is None and most <= limit and not verdict.faults:
        raise CannotRun(f"the requests went too slowly to reach {rate}")
    shape = ""
    if most > limit:
        shape = ": no limit was met" if fewest is None else ": a higher limit, a fixed window or a bucket"
    verdict.check(most <= limit, f"{most:,} passed within one window, against the stated {rate}{shape}")
    if fewest is not None:
        shape = ": a lower limit, no room for a burst, or refusals that count" if fewest < limit else ""
        verdict.check(fewest >= limit, f"It refused with as few as {fewest:,} passed in the window{shape}")


async def _judge_retry_after(probe: _Probe, verdict: Verdict) -> None:
    for _ in range(2 * probe.rate.limit + 1):
        if not succeeded(refusal := await probe.ask()):
            break
    else:
        verdict.note("Retry-After was not tried: requests sent one at a time were not refused")
        return
    if refusal.status not in _REFUSALS:
        verdict.check(False, f"After the flood, a request failed: {refusal.cause} ({excerpt(refusal)})")
        return
    wait = retry_after(refusal)
    if wait is None or wait > probe.rate.seconds + 1:
        verdict.check(
            False, f"Retry-After is {'missing' if wait is None else f'{wait} s, beyond the window'}"
        )
        return
    await sleep_until(time.monotonic() + wait)
    answer = await probe.ask()
    verdict.check(succeeded(answer), f"After the {wait} s of Retry-After, the answer was {answer.cause}")


DRILL = Drill(run, seconds=0, load=1, needs=("rate",))
