"""Whether Redis, the database and the back ends answer, and whether their clocks agree with ours."""

import asyncio
import sqlite3
import time
from collections.abc import Awaitable, Callable
from contextlib import closing
from email.utils import parsedate_to_datetime
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import aiohttp
from sqlalchemy.exc import DBAPIError
from yarl import URL

from keepwire.protocol.signing import MAX_CLOCK_SKEW
from keepwire.settings.server import Settings
from keepwire.tenants.errors import StoreError
from keepwire.tenants.store import first_line, postgres_engine
from keepwire.tools.doctor.finding import Finding

_TIMEOUT = 10
_NOTICEABLE_SKEW = 5
_BACKENDS = ("metrics", "logs", "traces", "metrics_read", "logs_read", "traces_read")


class _NoAnswer(Exception):
    """Its message gives the cause without the URL, which may hold a password."""


async def check_services(settings: Settings) -> list[Finding]:
    checks = []
    if settings.redis:
        checks.append(_check("Redis", "redis", partial(_ask_redis, settings.redis)))
    if settings.database:
        checks.append(
            _check("database", "database", partial(asyncio.to_thread, _ask_postgres, settings.database))
        )
    for name in _BACKENDS if settings.intake else ():
        if url := getattr(settings.intake, f"{name}_url"):
            checks.append(_check(name.replace("_", " "), f"intake.{name}_url", partial(_ask_backend, url)))
    found = [finding for findings in await asyncio.gather(*checks) for finding in findings]
    return found if settings.database else [*found, _check_file(settings.data_dir / "tenants.db")]


async def _check(subject: str, setting: str, ask: Callable[[], Awaitable[float | None]]) -> list[Finding]:
    """`ask` returns the service's own time, or None if the service does not report it."""
    before = time.time()
    try:
        their_time = await asyncio.wait_for(ask(), _TIMEOUT)
    except (_NoAnswer, TimeoutError) as error:
        why = str(error) or f"no answer within {_TIMEOUT} s"
        return [Finding("problem", subject, why, f"Start it, or correct the setting `{setting}`.")]
    after = time.time()
    findings = [Finding("ok", subject, "answers")]
    skew = 0 if their_time is None else max(before - their_time, their_time - after)
    if skew > _NOTICEABLE_SKEW:
        found, advice = f"{skew:,.0f} s off from that of {subject}", "Synchronise both hosts by NTP."
        findings.append(Finding("problem" if skew > MAX_CLOCK_SKEW else "warning", "clock", found, advice))
    return findings


async def _ask_redis(url: str) -> float:
    if not find_spec("redis"):
        raise _NoAnswer('it needs the extra of that name: pip install ".[redis]" in a checkout')
    from redis import RedisError

    from keepwire.broker.redis.location import connect

    try:
        async with connect(url) as client:
            seconds, _ = await client.time()
    except (RedisError, OSError, ValueError) as error:
        raise _NoAnswer(first_line(error)) from None
    return float(seconds)


def _ask_postgres(url: str) -> float:
    """Connects directly, because `Store` would migrate the schema under a running server."""
    try:
        engine = postgres_engine(url)
        try:
            with engine.connect() as db:
                return float(db.exec_driver_sql("SELECT extract(epoch FROM now())").scalar_one())
        finally:
            engine.dispose()
    except (StoreError, DBAPIError) as error:
        raise _NoAnswer(first_line(error)) from None


async def _ask_backend(url: str) -> float | None:
    base = URL(url)
    try:
        async with aiohttp.request("GET", base / "health", allow_redirects=False) as answer:
            status, date = answer.status, answer.headers.get("Date", "")
    except aiohttp.ClientError as error:
        raise _NoAnswer(f"{base.origin()} cannot be reached ({type(error).__name__})") from None
    if status != 200:
        raise _NoAnswer(f"{base.origin()} answered {status} on /health")
    try:
        return parsedate_to_datetime(date).timestamp()
    except ValueError:
        return None


def _check_file(path: Path) -> Finding:
    try:
        if not path.exists():
            return Finding("ok", "database", f"{path} will be made at the first start")
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as db:
            (outcome,) = db.execute("PRAGMA quick_check(1)").fetchone()
    except (sqlite3.Error, OSError) as error:
        outcome = str(error)
    if outcome == "ok":
        return Finding("ok", "database", f"{path} is sound")
    advice = "Run the doctor as the server's user. If you did, restore a copy that `keepwire backup` made."
    return Finding("problem", "database", f"{path}: {' '.join(outcome.split())}", advice)
