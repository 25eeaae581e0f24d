"""Stands in for open browser tabs: it makes the requests of web/console, at the same intervals."""

import asyncio
import multiprocessing
import os
import random
import re
from collections import Counter
from contextlib import contextmanager
from datetime import UTC, datetime

import aiohttp

FRAME = {"session": 10}
APP_PAGE = FRAME | {"apps/{app}": 15}
OVERVIEW = FRAME | {"activity": 2, "health": 2, "charts?span=30m": 5, "apps": 30}
SUMMARY = APP_PAGE | {
    "apps/{app}/stats": 2,
    "apps/{app}/slowest": 5,
    "apps/{app}/charts?span=30m": 5,
    "usage?app={app}&since={today}": 5,
}
CHANNELS = APP_PAGE | {"apps/{app}/channels?prefix=": 3}
DEBUG = APP_PAGE | {"apps/{app}/events?after={after}": 0.5}
TABS = (OVERVIEW, DEBUG, SUMMARY, CHANNELS, OVERVIEW)
TAP_CLOSES_AFTER = 5


@contextmanager
def open_consoles(server, app_ids):
    """One tab for each app id. Yields a Counter, which has the answers' statuses once the block ends."""
    secret = re.search(r"http\S+[=/#]([\w-]{20,})", server.cli("login").stdout)[1]
    context, statuses = multiprocessing.get_context("spawn"), Counter()
    ours, theirs = context.Pipe()
    browser = context.Process(
        target=_run, args=(theirs, server.console_address, secret, app_ids), daemon=True
    )
    browser.start()
    theirs.close()
    try:
        ours.recv()
        yield statuses
        ours.send("close")
        statuses.update(ours.recv())
    finally:
        browser.kill()
        browser.join()


def _run(*args):
    asyncio.run(_browse(*args))


async def _browse(pipe, address, secret, app_ids):
    statuses, today = Counter(), datetime.now(UTC).date()

    async def poll(url, app, every):
        after = ""
        await asyncio.sleep(random.random() * min(every, 5))
        while True:
            async with session.get(url.format(app=app, today=today, after=after)) as response:
                await response.read()
                statuses[response.status] += 1
                if "{after}" in url and response.ok:
                    after = (await response.json())["next"]
            await asyncio.sleep(every)

    jar = aiohttp.CookieJar(unsafe=True)  # Or it would keep no cookie from an IP address.
    async with aiohttp.ClientSession(f"http://{address}/api/v1/", cookie_jar=jar) as session:
        await session.post("session/link", json={"secret": secret}, raise_for_status=True)
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))  # Real browsers are on other machines.
        async with asyncio.TaskGroup() as group:
            polls = [
                group.create_task(poll(url, app, every))
                for number, app in enumerate(app_ids)
                for url, every in TABS[number % len(TABS)].items()
            ]
            pipe.send("open")
            await asyncio.to_thread(pipe.recv)
            for task in polls:
                task.cancel()
    pipe.send(statuses)
