"""Who is calling: checks tokens, logins and passwords, and throttles guessing."""

import asyncio
import hmac
import math
import time
from collections.abc import Sequence
from functools import partial
from ipaddress import IPv6Address, IPv6Network, ip_address
from typing import NamedTuple

from keepwire.limits.rate import Check, Rate
from keepwire.limits.window import SlidingWindows
from keepwire.logs import log
from keepwire.system import files
from keepwire.tenants.errors import NotFound
from keepwire.tenants.registry import Registry
from keepwire.tenants.roster import roster_path
from keepwire.tools.console.credentials import LOGIN_SECONDS, Credentials, Kind
from keepwire.tools.console.errors import Refused
from keepwire.tools.console.tokens import digest
from keepwire.tools.console.turns import Turns

ATTEMPTS_FROM_AN_ADDRESS = Rate(10, 60)
ATTEMPTS_ON_AN_ACCOUNT = Rate(30, 60)  # Above the limit per address, so one cannot lock the owner out.
REQUESTS_OF_AN_ACCOUNT = Rate(1200, 60)
_REMEMBER_SECONDS = 1.0  # Spares the store when polled. Another node's revocation takes this long.
_MOST_REMEMBERED = 10_000


class Caller(NamedTuple):
    """Who made a request. `account` is None for the operator."""

    account: str | None
    actor: str  # For the log of admin actions.
    credential: str | None = None
    csrf: str | None = None  # Only a login has one: browsers send its cookie unasked.
    expires: float | None = None  # Of a token.
    identity: str | None = None  # The account's.

    def owns(self, account: str | None) -> bool:
        return self.account is None or self.account == account


class _Remembered(NamedTuple):
    caller: Caller
    until: float
    version: object


class Authenticator:
    def __init__(self, registry: Registry, credentials: Credentials) -> None:
        self._registry = registry
        self._credentials = credentials
        self._roster = roster_path(registry.settings)
        self._admin_digest = registry.settings.admin_token and digest(registry.settings.admin_token)
        self._remembered: dict[tuple[Kind, str], _Remembered] = {}  # The least recently checked first.
        self._revocations = 0
        self._store_id: str | None = None
        # Strangers have tables and queues of their own, so that they cannot push out those who are known.
        self._windows = SlidingWindows()
        self._attempts = SlidingWindows()
        self._rechecks = Turns("requests", each=1, queue_each=200, total=2)
        self._first_checks = Turns("unknown tokens", each=1, queue_each=64, total=1, queue_total=256)
        # One password at a time: each takes 19 MB.
        self.hashing = Turns("passwords", each=1, queue_each=32, total=1, queue_total=128)
        self.requests = Turns("requests from this account", each=4, queue_each=64)
        # SQLite has no queue for its lock, so a tenant's overlapping changes would never let go of it.
        self.changes = Turns("changes from this account", each=1, queue_each=64)

    async def identify(self, kind: Kind, secret: str, address: str) -> Caller | None:
        key = kind, digest(secret)
        if kind == "token" and self._admin_digest and hmac.compare_digest(key[1], self._admin_digest):
            return Caller(None, "operator (admin_token)")
        if (caller := self._recall(key)) is None:
            if known := self._remembered.get(key):
                turn = self._rechecks.take(known.caller.identity or "")
            else:
                turn = self._first_checks.take(_network(address))
            async with turn:
                caller = self._recall(key) or await self._check(key, secret)
        if caller and caller.identity:
            self.throttle(
                "requests from this account", Check(f"api:{caller.identity}", REQUESTS_OF_AN_ACCOUNT)
            )
        return caller

    def forget(self) -> None:
        """Call after ending any credential, so that it stops working here at once."""
        self._revocations += 1

    def _version(self) -> object:
        """The roster changes with accounts, so a deleted one's token never acts for its successor."""
        return self._revocations, files.stamp(self._roster)

    def _recall(self, key: tuple[Kind, str]) -> Caller | None:
        known = self._remembered.get(key)
        if known and time.monotonic() < known.until and known.version == self._version():
            return known.caller
        return None

    async def _check(self, key: tuple[Kind, str], secret: str) -> Caller | None:
        until, version = time.monotonic() + _REMEMBER_SECONDS, self._version()
        caller = await asyncio.to_thread(self._look_up, key[0], secret)
        self._remembered.pop(key, None)
        if caller:
            if len(self._remembered) >= _MOST_REMEMBERED:
                del self._remembered[next(iter(self._remembered))]
            self._remembered[key] = _Remembered(caller, until, version)
        return caller

    async def log_in(self, account: str, password: str, address: str) -> str:
        """Returns the login's secret."""
        stamp = await self.check_password(account, password, address)
        if stamp is None:
            raise Refused(401, "wrong_password", "the account's name or password is wrong")
        return await asyncio.to_thread(self._open_login, account, stamp, address)

    async def check_password(self, account: str, password: str, address: str) -> str | None:
        """The password's stamp, or None if wrong. It is read first, so a concurrent change ends the login."""
        self._count_attempt(address, Check(f"account:{digest(account)}", ATTEMPTS_ON_AN_ACCOUNT))
        async with self.hashing.take(_network(address)):
            stamp = await asyncio.to_thread(self._registry.password_stamp, account)
            if await asyncio.to_thread(self._registry.check_password, account, password):
                return stamp
        log.occasionally("wrong password at the console", address=address)
        return None

    # A link cannot be guessed, so only wrong ones count as attempts, and a good one is never throttled.

    async def log_in_by_link(self, secret: str, address: str) -> str:
        async with self._first_checks.take(_network(address)):
            usable = await asyncio.to_thread(self._credentials.use_link, secret)
        if not usable:
            raise self._wrong_link(address, "`keepwire login` prints a new one")
        return await asyncio.to_thread(self._open_login, None, None, address)

    async def log_in_by_invitation(self, account: str, secret: str, password: str, address: str) -> str:
        async with self._first_checks.take(_network(address)):
            is_invited = await asyncio.to_thread(self._registry.is_invited, account, secret)
        if is_invited:
            accept = partial(self._registry.accept_invitation, actor=_actor(account))
            async with self.hashing.take(_network(address)):
                stamp = await asyncio.to_thread(accept, account, secret, password)
            if stamp:
                self.forget()
                return await asyncio.to_thread(self._open_login, account, stamp, address)
        raise self._wrong_link(address, "ask the operator for a new one")

    async def store_id(self) -> str:
        if self._store_id is None:
            async with self._first_checks.take(""):
                self._store_id = self._store_id or await asyncio.to_thread(self._registry.store_id)
        return self._store_id

    def _wrong_link(self, address: str, advice: str) -> Refused:
        self._count_attempt(address)
        return Refused(401, "wrong_link", f"this link was used or has expired; {advice}")

    def _look_up(self, kind: Kind, secret: str) -> Caller | None:
        found = self._credentials.find(kind, secret)
        if found is None:
            return None
        try:
            identity = found.account and self._registry.account(found.account).identity
        except NotFound:
            return None
        caller = Caller(found.account, _actor(found.account), found.id, identity=identity)
        if kind == "token":
            return caller._replace(actor=f"{caller.actor} (token {found.id})", expires=found.expires)
        return caller._replace(csrf=digest(f"csrf:{secret}"))

    def _open_login(self, account: str | None, stamp: str | None, address: str) -> str:
        login, secret = self._credentials.issue("login", address, account, LOGIN_SECONDS, stamp=stamp)
        detail = f"from {address}"
        self._registry.record_action("login", login.id, account=account, detail=detail, actor=_actor(account))
        return secret

    def _count_attempt(self, address: str, *more: Check) -> None:
        from_there = Check(f"from:{_network(address)}", ATTEMPTS_FROM_AN_ADDRESS)
        _throttle(self._attempts, "attempts to sign in", (from_there, *more))

    def throttle(self, what: str, *checks: Check) -> None:
        _throttle(self._windows, what, checks)


def _throttle(windows: SlidingWindows, what: str, checks: Sequence[Check]) -> None:
    windows.free_idle_keys()
    verdict = windows.decide([check._replace(owner=what) for check in checks])  # Only owned keys are bounded.
    if not verdict.allowed:
        wait = math.ceil(verdict.retry_after)
        raise Refused(429, "throttled", f"too many {what}; try again in {wait} s", {"Retry-After": str(wait)})


def _actor(account: str | None) -> str:
    return "operator" if account is None else f"account {account}"


def _network(address: str) -> str:
    """One IPv6 host usually has a whole /64."""
    try:
        parsed = ip_address(address)
    except ValueError:
        return "unknown"
    if isinstance(parsed, IPv6Address):
        return str(parsed.ipv4_mapped or IPv6Network((int(parsed), 64), strict=False))
    return address
