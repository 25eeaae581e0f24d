"""Polls the statistics routes while clients come and go. They must not hang, miscount or delay events."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from functools import partial

from keepwire.tools.bench.api import Answer
from keepwire.tools.bench.drills import traffic
from keepwire.tools.bench.drills.base import CannotRun, Drill, Setup
from keepwire.tools.bench.drills.calls import Calls, Http, excerpt, succeeded
from keepwire.tools.bench.drills.verdict import Verdict
from keepwire.tools.bench.load import Load

_POLLERS = 4
_PAUSE = 0.05


class _Route:
    def __init__(self, name: str, ask: Callable[[], Awaitable[Answer]]) -> None:
        self.name, self._ask = name, ask
        self.calls = Calls()
        self.unit = ""
        self.before = self.lowest = self.latest = 0
        self.unreadable = 0

    async def begin(self) -> Answer:
        answer = await self._ask()
        if found := _figure(answer):
            self.unit, self.before = found
            self.lowest = self.latest = self.before
        return answer

    async def poll(self) -> None:
        answer = await self.calls.time(self._ask())
        if found := _figure(answer):
            self.lowest, self.latest = min(self.lowest, found[1]), found[1]
        elif self.unit and succeeded(answer):
            self.unreadable += 1

    async def keep_polling(self) -> None:
        while True:
            await self.poll()
            await asyncio.sleep(_PAUSE)

    async def wait_for_baseline(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        await self.poll()
        while self.latest > self.before and time.monotonic() < deadline:
            await asyncio.sleep(_PAUSE)
            await self.poll()


async def run(setup: Setup, verdict: Verdict) -> None:
    async with (
        traffic.subscribed(setup, setup.load) as load,
        Load(setup.target, timeout=setup.timeout) as visitors,
        Http(setup.timeout, setup.target.ca_file) as http,
    ):
        routes = await _find_routes(setup, load, http, verdict)
        held = {"connections": load.active, "channels": sum(bool(each.subscribers) for each in load.channels)}
        rate = max(20, setup.load // 10)
        for _ in range(rate):  # About one visitor a channel, so that channels are created and removed too.
            visitors.add_channel()
        pollers = [route.keep_polling() for route in routes for _ in range(_POLLERS)]
        async with traffic.in_background(traffic.churn(visitors, rate), *pollers):
            await load.run(setup.seconds, min(1, setup.seconds))
        await asyncio.gather(*(route.wait_for_baseline(setup.timeout) for route in routes))
        for route in routes:
            _judge(route, held.get(route.unit, 0), setup, verdict)
        verdict.none_failed(visitors.tally, "connect", f"visitors failed, of {visitors.tally.connected:,}")
        verdict.check_clients(load.take(), setup.max_p99)


async def _find_routes(setup: Setup, load: Load, http: Http, verdict: Verdict) -> list[_Route]:
    routes = []
    for path in ("channels", "connections", "stats"):
        route = _Route(f"/apps/{setup.target.app_id}/{path}", partial(load.api.request, "GET", path))
        if (await route.begin()).status == 404:
            verdict.note(f"{route.name} is not served")
        else:
            routes.append(route)
    if setup.stats_url:
        routes.append(_Route("--stats-url", partial(http.request, setup.stats_url, setup.token)))
        answer = await routes[-1].begin()
        if 300 <= answer.status < 500 or answer.error not in ("", "timeout"):
            raise CannotRun(f"--stats-url failed: {answer.cause} ({excerpt(answer)})")
    if not routes:
        raise CannotRun("the server has no statistics route that it knows; give --stats-url")
    return routes


def _judge(route: _Route, held: int, setup: Setup, verdict: Verdict) -> None:
    verdict.check(route.calls.went_well(setup.max_p99), f"{route.name}: {route.calls}")
    if route.unit:
        verdict.check(
            route.lowest >= held and route.latest <= route.before and not route.unreadable,
            f"{route.name} counted {route.before:,} {route.unit} before the churn, {route.latest:,} after "
            f"and {route.lowest:,} at the lowest, with {held:,} held throughout"
            + (f"; {route.unreadable:,} answers had no count" if route.unreadable else ""),
        )


def _figure(answer: Answer) -> tuple[str, int] | None:
    try:
        document = json.loads(answer.body) if succeeded(answer) else None
    except ValueError:
        return None
    match document:
        case {"totals": {"connections": int(count)}} | {"connections": int(count)}:
            return "connections", count
        case {"channels": dict(channels) | list(channels)}:
            return "channels", len(channels)
    return None


DRILL = Drill(run, seconds=30, load=2000)
