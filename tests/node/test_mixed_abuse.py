"""The neighbours drill's overloads, several at once and in a seeded order, against a small memory budget."""

import asyncio
import random
import re
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest

from keepwire.system.sockets import raise_descriptor_limit
from keepwire.tools.bench.drills.base import Setup
from keepwire.tools.bench.drills.neighbours.noisy import NoisyTenant, NotProduced
from keepwire.tools.bench.drills.neighbours.rows import ROWS
from keepwire.tools.bench.target import Target
from tests.node.crowd import CONFIG, crowd
from tests.support.api import App
from tests.support.redis import Redis
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

MB = 1024 * 1024
NOISY = App.numbered(2)
MIXED = [name for name, row in ROWS.items() if not row.configuration and name != "descriptors"]


def resident(pid, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024


async def overload(setup, name):
    with closing(NoisyTenant(setup)) as noisy, suppress(NotProduced):  # Being refused is its own business.
        if ROWS[name].prepare:
            await ROWS[name].prepare(noisy)
        await ROWS[name].overload(noisy)


@pytest.mark.parametrize(("seed", "clustered"), [(1, False), (2, True)])
async def test_a_neighbour_notices_nothing_and_the_worker_keeps_to_its_budget(serve, seed, clustered):
    raise_descriptor_limit()
    names = random.Random(seed).sample(MIXED, len(MIXED))
    with ExitStack() as stack:
        apps = [*CONFIG["apps"], NOISY.config(channels=[{"match": "history-*", "history": 100}])]
        # A busy test machine must not make the server shed everyone's work.
        config = CONFIG | {"apps": apps, "memory_budget": "128MB", "overload_lag": 60}
        server = serve(
            config | {"redis": stack.enter_context(Redis()).url if clustered else None}, console=False
        )
        target = Target(server.host, server.port, NOISY.id, NOISY.key, NOISY.secret)
        setup, worker = Setup(target, noisy=target, seconds=4, load=40, timeout=4), server.worker_pid
        async with crowd(server):
            for at in range(0, len(names), 4):
                await asyncio.gather(*(overload(setup, name) for name in names[at : at + 4]))
        stats = server.worker_stats()
        refusals = {app["app_id"]: app["refusals"] for app in stats["apps"]}
        assert refusals[NOISY.id].keys() & {"memory_budget", "inbox_budget"} and not refusals["1"]
        assert not stats["counters"]["internal_errors"] and not stats["counters"].get("redis_outages")
        assert server.worker_pid == worker and resident(worker, "VmHWM") < 128 * MB
        await eventually(lambda: server.worker_stats()["budgets"]["tables"]["used"] == 0, 60)
