"""Whether Redis, the database and the back ends answer, and whether their clocks agree with ours."""

import asyncio
import sqlite3
import time
from collections.abc import Awaitable, Callable
from contextlib import closing
from email.utils import parsedate_to_datetime
from functools import partial
from importlib.util import find_spec
from ipaddress import ip_address
from pathlib import Path
from typing import Any, cast

import aiohttp
from sqlalchemy.exc import DBAPIError
from yarl import URL

from keepwire.protocol.signing import MAX_CLOCK_SKEW
from keepwire.settings.server import Settings
from keepwire.tenants.errors import StoreError
from keepwire.tenants.postgres import postgres_engine
from keepwire.tenants.store import first_line
from keepwire.tools.doctor.finding import Answer, Finding, Refused

_TIMEOUT = 10
_NOTICEABLE_SKEW = 5
_BACKENDS = ("metrics", "logs", "traces", "metrics_read", "logs_read", "traces_read")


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


async def _check(subject: str, setting: str, ask: Callable[[], Awaitable[Answer]]) -> list[Finding]:
    before, usual_advice = time.time(), f"Start it, or correct the setting `{setting}`."
    try:
        their_time, more = await asyncio.wait_for(ask(), _TIMEOUT)
    except Refused as error:
        return [Finding("problem", subject, str(error), error.advice or usual_advice)]
    except TimeoutError:
        return [Finding("problem", subject, f"no answer within {_TIMEOUT} s", usual_advice)]
    after = time.time()
    findings = [Finding("ok", subject, "answers"), *more]
    skew = 0 if their_time is None else max(before - their_time, their_time - after)
    if skew > _NOTICEABLE_SKEW:
        found, advice = f"{skew:,.0f} s off from that of {subject}", "Synchronise both hosts by NTP."
        findings.append(Finding("problem" if skew > MAX_CLOCK_SKEW else "warning", "clock", found, advice))
    return findings


async def _ask_redis(url: str) -> Answer:
    if not (find_spec("redis") and find_spec("hiredis")):
        raise Refused('it needs the extra of that name: pip install ".[redis]" in a checkout')
    from keepwire.tools.doctor.redis import ask_redis

    return await ask_redis(url)


def _ask_postgres(url: str) -> Answer:
    """Connects directly, because `Store` would migrate the schema under a running server."""
    query = "SELECT extract(epoch FROM now()), current_setting('transaction_read_only')::bool"
    try:
        engine = postgres_engine(url)
        try:
            with engine.connect() as db:
                seconds, read_only = db.exec_driver_sql(query).one()
                link = cast(Any, db.connection.driver_connection).pgconn
                address, encrypted = link.hostaddr.decode(), link.ssl_in_use
        finally:
            engine.dispose()
    except (StoreError, DBAPIError) as error:
        raise Refused(first_line(error)) from None
    if read_only:
        raise Refused("it is read-only, as a standby is", "Name the primary, or list all the hosts.")
    if encrypted or not address or ip_address(address).is_loopback:
        return Answer(float(seconds))
    found = f"the connection to {address} is not encrypted, and apps' secrets cross it"
    advice = "Unless that network is yours alone, add ?sslmode=verify-full to `database`."
    return Answer(float(seconds), [Finding("warning", "database TLS", found, advice)])


async def _ask_backend(url: str) -> Answer:
    base = URL(url)
    try:
        async with aiohttp.request("GET", base / "health", allow_redirects=False) as answer:
            status, date = answer.status, answer.headers.get("Date", "")
    except aiohttp.ClientError as error:
        raise Refused(f"{base.origin()} cannot be reached ({type(error).__name__})") from None
    if status != 200:
        raise Refused(f"{base.origin()} answered {status} on /health")
    try:
        return Answer(parsedate_to_datetime(date).timestamp())
    except ValueError:
        return Answer(None)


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
