"""Who is calling: checks tokens, logins and passwords, and throttles guessing."""

import asyncio
import hmac
import math
import time
from ipaddress import IPv6Address, IPv6Network, ip_address
from typing import NamedTuple

from keepwire.limits.rate import Check, Rate
from keepwire.limits.window import SlidingWindows
from keepwire.logs import log
from keepwire.tenants.registry import Registry
from keepwire.tools.console.credentials import LOGIN_SECONDS, Credentials, Kind, digest
from keepwire.tools.console.errors import Refused

ATTEMPTS_FROM_AN_ADDRESS = Rate(10, 60)
ATTEMPTS_ON_AN_ACCOUNT = Rate(30, 60)  # Above the limit per address, so one cannot lock the owner out.
REQUESTS_OF_AN_ACCOUNT = Rate(1200, 60)
_REMEMBER_SECONDS = 1.0  # Spares the store when polled. Another node's revocation takes this long.
_MOST_REMEMBERED = 1000


class Caller(NamedTuple):
    """Who made a request. `account` is None for the operator."""

    account: str | None
    actor: str  # For the log of admin actions.
    credential: str | None = None
    csrf: str | None = None  # Only a login has one: browsers send its cookie unasked.
    expires: float | None = None  # Of a token.

    def owns(self, account: str | None) -> bool:
        return self.account is None or self.account == account


class Authenticator:
    def __init__(self, registry: Registry, credentials: Credentials) -> None:
        self._registry = registry
        self._credentials = credentials
        self._admin_digest = registry.settings.admin_token and digest(registry.settings.admin_token)
        self._windows = SlidingWindows(max_keys=10_000)
        self._remembered: dict[tuple[Kind, str], tuple[float, Caller]] = {}
        self.hashing = asyncio.Lock()  # One password at a time: each takes 19 MB.

    async def identify(self, kind: Kind, secret: str) -> Caller | None:
        key = kind, digest(secret)
        if kind == "token" and self._admin_digest and hmac.compare_digest(key[1], self._admin_digest):
            return Caller(None, "operator (admin_token)")
        until, caller = self._remembered.get(key, (0.0, None))
        if time.monotonic() >= until:
            remembered, until = self._remembered, time.monotonic() + _REMEMBER_SECONDS
            caller = await asyncio.to_thread(self._look_up, kind, secret)
            if len(remembered) >= _MOST_REMEMBERED:
                remembered.clear()
            if caller:
                remembered[key] = until, caller
        if caller and caller.account:
            self.throttle(
                "requests from this account", Check(f"api:{caller.account}", REQUESTS_OF_AN_ACCOUNT)
            )
        return caller

    def forget(self) -> None:
        """Call after ending any credential, so that it stops working here at once."""
        self._remembered = {}

    async def log_in(self, account: str, password: str, address: str) -> str:
        """Returns the login's secret."""
        stamp = await self.check_password(account, password, address)
        if stamp is None:
            raise Refused(401, "wrong_password", "the account's name or password is wrong")
        return await asyncio.to_thread(self._open_login, account, stamp, address)

    async def check_password(self, account: str, password: str, address: str) -> str | None:
        """The password's stamp, or None if wrong. It is read first, so a concurrent change ends the login."""
        self._count_attempt(address, Check(f"account:{digest(account)}", ATTEMPTS_ON_AN_ACCOUNT))
        async with self.hashing:
            stamp = await asyncio.to_thread(self._registry.password_stamp, account)
            if await asyncio.to_thread(self._registry.check_password, account, password):
                return stamp
        log.occasionally("wrong password at the console", address=address)
        return None

    async def log_in_by_link(self, secret: str, address: str) -> str:
        self._count_attempt(address)
        if not await asyncio.to_thread(self._credentials.use_link, secret):
            raise Refused(
                401, "wrong_link", "this link was used or has expired; `keepwire login` prints a new one"
            )
        return await asyncio.to_thread(self._open_login, None, None, address)

    def _look_up(self, kind: Kind, secret: str) -> Caller | None:
        found = self._credentials.find(kind, secret)
        if found is None:
            return None
        if kind == "token":
            return Caller(
                found.account, f"{_actor(found.account)} (token {found.id})", found.id, expires=found.expires
            )
        return Caller(found.account, _actor(found.account), found.id, digest(f"csrf:{secret}"))

    def _open_login(self, account: str | None, stamp: str | None, address: str) -> str:
        login, secret = self._credentials.issue("login", address, account, LOGIN_SECONDS, stamp=stamp)
        detail = f"from {address}"
        self._registry.record_action("login", login.id, account=account, detail=detail, actor=_actor(account))
        return secret

    def _count_attempt(self, address: str, *more: Check) -> None:
        self.throttle(
            "attempts to sign in", Check(f"from:{_network(address)}", ATTEMPTS_FROM_AN_ADDRESS), *more
        )

    def throttle(self, what: str, *checks: Check) -> None:
        self._windows.free_idle_keys()
        verdict = self._windows.decide(checks)
        if not verdict.allowed:
            wait = math.ceil(verdict.retry_after)
            raise Refused(
                429, "throttled", f"too many {what}; try again in {wait} s", {"Retry-After": str(wait)}
            )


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
