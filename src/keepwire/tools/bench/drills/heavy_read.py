"""Many wide queries at once. Does the back end stay up, and do writes go on?"""

import asyncio
import random
import time

from keepwire.tools.bench.drills.agent import Agent, left_out
from keepwire.tools.bench.drills.base import CannotRun, Drill, Setup
from keepwire.tools.bench.drills.calls import Calls, excerpt, succeeded
from keepwire.tools.bench.drills.monitor import ProcessMonitor
from keepwire.tools.bench.drills.verdict import Verdict

_READERS = 16
_SAMPLES = 120  # Half an hour of each series.
_BATCH = 1000
_QUERY_TIMEOUTS = 9  # Multiples of --timeout: a query may first queue, then run to the server's limit.
_REFUSALS = {f"HTTP {status}" for status in (400, 413, 422, 429, 503, 504)}


async def run(setup: Setup, verdict: Verdict) -> None:
    writes, queries = Calls(), Calls()
    async with Agent(setup) as agent:
        await _seed(agent, verdict)

        query_timeout, end = _QUERY_TIMEOUTS * setup.timeout, time.monotonic() + setup.seconds

        async def read(turn: int) -> None:
            """Waits for its last query even past the end, so that one that hangs is counted."""
            while True:
                if not succeeded(await queries.time(agent.read(*_wide(agent.selector, turn), query_timeout))):
                    await asyncio.sleep(0.1)
                if time.monotonic() > end:
                    return
                turn += 1

        async with ProcessMonitor(setup.pid, setup.seconds) as monitor:
            async with asyncio.TaskGroup() as readers:
                for first in range(_READERS):
                    readers.create_task(read(first))
                await agent.write_steadily(writes, setup.seconds, min(setup.load, 200))
            verdict.check(
                queries.failures.keys() <= _REFUSALS, f"Wide queries, {_READERS} at once: {queries}"
            )
            if not queries.succeeded:
                verdict.note("No wide query was answered, so the back end may have borne none")
            verdict.check(writes.went_well(setup.max_p99), f"Writes meanwhile: {writes}")
            start = time.monotonic()
            failure = await agent.look_for(0, query_timeout)
            outcome = f"still failed: {failure}" if failure else "was answered"
            verdict.check(not failure, f"{time.monotonic() - start:.1f} s later, a small query {outcome}")
            monitor.judge_restarts(verdict)


async def _seed(agent: Agent, verdict: Verdict) -> None:
    series = agent.setup.load
    for first in range(0, series, _BATCH):
        answer = await agent.write(agent.batch(range(first, min(series, first + _BATCH)), _SAMPLES))
        if not succeeded(answer) or left_out(answer):
            why = left_out(answer) or f"{answer.cause} ({excerpt(answer)})"
            raise CannotRun(f"only {first:,} of the {series:,} series to query were taken: {why}")
    if failure := await agent.look_for(series - 1, 3 * agent.setup.timeout):
        raise CannotRun(f"what it wrote cannot be read with --read-token: {failure}")
    verdict.note(f"Wrote {series:,} series of {_SAMPLES} samples to query")


def _wide(selector: str, turn: int) -> tuple[str, dict[str, object]]:
    now = int(time.time())
    # Steps differ, so that no cache can answer.
    hour = {"start": now - 3600, "end": now, "step": f"{random.uniform(10, 20):.3f}"}
    queries: list[tuple[str, dict[str, object]]] = [
        ("query_range", {"query": selector, **hour}),
        ("query_range", {"query": f"quantile(0.99, quantile_over_time(0.99, {selector}[1h]))", **hour}),
        ("query_range", {"query": f"sum by (series) (rate({selector}[1d]))", **hour}),
        ("series", {"match[]": selector, "start": now - 30 * 86400, "end": now}),
    ]
    return queries[turn % len(queries)]


DRILL = Drill(run, seconds=30, load=20_000, needs=("token", "read_token"), subject="backend")
