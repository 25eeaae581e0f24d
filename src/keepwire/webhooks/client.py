"""One signed attempt at one delivery.

aiohttp takes 12 MB, so a server loads it only once it has a webhook. It is the one thing that a worker may
import late: all of it at once, and none of our own code, so a newer install does no harm.
"""

import asyncio
import hmac
import os
import socket
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from contextvars import ContextVar
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from keepwire import __version__
from keepwire.limits.budget import Budget
from keepwire.logs import log
from keepwire.settings.addresses import parse_proxy
from keepwire.settings.tenancy import Webhook
from keepwire.tenants.policy import AppPolicy
from keepwire.webhooks.addresses import may_reach
from keepwire.webhooks.keepalive import IDLE_SECONDS, KeepAlive
from keepwire.webhooks.records import Delivery

if TYPE_CHECKING:
    import aiohttp
    from aiohttp.abc import ResolveResult

# With what getaddrinfo and yarl would import for the first host that needs it.
_LIBRARIES = ("aiohttp", "encodings.idna", "idna.uts46data")
TIMEOUT = 10.0
_ANSWER_BYTES = 16 * 1024
_ANSWER_SECONDS = 0.25
_ADDRESSES_A_FAMILY = 2  # While none answers, each that is tried holds a descriptor.
_owner: ContextVar[str] = ContextVar("owner")  # Of the request, for the resolver, which aiohttp calls.
_RESERVED_HEADERS = frozenset(
    {
        "content-length",
        "content-type",
        "transfer-encoding",
        "x-keepwire-delivery",
        "x-pusher-key",
        "x-pusher-signature",
    }
)


class AttemptResult(NamedTuple):
    http_status: int | None = None
    error: str | None = None
    refused: bool = False

    @property
    def delivered(self) -> bool:
        return self.http_status is not None and 200 <= self.http_status < 300

    def __str__(self) -> str:
        return self.error or f"HTTP {self.http_status}"


class _AddressRefused(OSError):
    pass


def load_libraries() -> None:
    """Blocks, and raises what an import may."""
    for name in _LIBRARIES:
        import_module(name)


class WebhookClient:
    def __init__(self, allowed_networks: Iterable[str], max_lookups: int, max_kept: int) -> None:
        self.lookups: Budget[str] = Budget(max_lookups)
        self._keep_alive = KeepAlive(max_kept)
        self._allowed = tuple(map(parse_proxy, allowed_networks))
        # Stored apps have a pool of their own, so they never borrow a connection that was not checked.
        self._sessions: dict[tuple[bool, bool], aiohttp.ClientSession] = {}
        self._loaded = False
        self._loading = asyncio.Lock()

    def load(self) -> None:
        load_libraries()
        self._loaded = True

    async def post(self, policy: AppPolicy, webhook: Webhook, delivery: Delivery) -> AttemptResult:
        if not self._loaded and (failure := await self._load_late()):
            return failure
        events = ",".join(event.text for event in delivery.events)
        body = f'{{"time_ms":{time.time_ns() // 1_000_000},"events":[{events}]}}'.encode()
        headers = {
            **{name: text for name, text in webhook.headers.items() if name.lower() not in _RESERVED_HEADERS},
            "Content-Type": "application/json",  # Pusher's Node SDK rejects a charset.
            "X-Pusher-Key": policy.settings.key,
            "X-Pusher-Signature": hmac.digest(policy.settings.secret.encode(), body, "sha256").hex(),
            "X-Keepwire-Delivery": delivery.id,
        }
        _owner.set(policy.owner)
        with self._keep_alive.request(policy.owner, delivery.url.split("/", 3)[2]) as kept:
            return await send(self._session(guarded=policy.stored, kept=kept), webhook.url, headers, body)

    async def close(self) -> None:
        while self._sessions:
            await self._sessions.popitem()[1].close()

    async def _load_late(self) -> AttemptResult | None:
        try:
            async with self._loading:
                if not self._loaded:
                    await asyncio.to_thread(self.load)
        except Exception as error:  # noqa: BLE001 - a deploy may have removed any part of it.
            log.occasionally(
                "webhooks wait: aiohttp cannot be loaded; run `keepwire upgrade`", error=repr(error)
            )
            return AttemptResult(error="the server cannot load its HTTP client until it is upgraded")
        return None

    def _session(self, *, guarded: bool, kept: bool) -> "aiohttp.ClientSession":
        import aiohttp

        if (guarded, kept) not in self._sessions:
            # aiohttp loaded the trusted certificates when it was imported, so this touches no file.
            connector = aiohttp.TCPConnector(
                limit=0,  # The sender sets the limits: in a shared one, hanging endpoints would hold up all.
                keepalive_timeout=IDLE_SECONDS if kept else None,
                force_close=not kept,
                resolver=cast(Any, _Resolver(self.lookups)),
                socket_factory=self._checked_socket if guarded else None,
            )
            self._sessions[guarded, kept] = aiohttp.ClientSession(
                connector=connector,
                cookie_jar=aiohttp.DummyCookieJar(),
                headers={"User-Agent": f"keepwire/{__version__}"},
                auto_decompress=False,
                trust_env=False,
            )
        return self._sessions[guarded, kept]

    def _checked_socket(self, target: "aiohttp.AddrInfoType") -> socket.socket:
        """Sees the very address about to be dialled, whether the URL spelled it or DNS gave it."""
        family, kind, protocol, _, address = target
        if not may_reach(str(address[0]), self._allowed):
            raise _AddressRefused("the address is not public, and not in the server's webhook_networks")
        return socket.socket(family, kind, protocol)


async def send(
    session: "aiohttp.ClientSession", url: str, headers: dict[str, str], body: bytes
) -> AttemptResult:
    import aiohttp

    try:
        async with asyncio.timeout(TIMEOUT):
            answer = await session.post(url, data=body, headers=headers, allow_redirects=False)
    except (aiohttp.ClientError, OSError, ValueError) as error:
        refused = isinstance(error.__cause__, _AddressRefused)
        return AttemptResult(error=str(error.__cause__) if refused else _describe(error), refused=refused)
    # The status is the whole answer. A short body is read only so that the connection can be used again.
    with suppress(aiohttp.ClientError, OSError, asyncio.IncompleteReadError):
        async with answer, asyncio.timeout(_ANSWER_SECONDS):
            await answer.content.readexactly(_ANSWER_BYTES)
    return AttemptResult(answer.status)


def _describe(error: Exception) -> str:
    """In our own words, because aiohttp's may quote the URL with its credentials."""
    import aiohttp

    match error:
        case TimeoutError():
            return f"no answer within {TIMEOUT:g} s"
        case aiohttp.ClientConnectorCertificateError():
            return f"bad certificate: {getattr(error.certificate_error, 'verify_message', 'not verified')}"
        case aiohttp.ClientSSLError():
            return "the TLS handshake failed"
        case aiohttp.ClientConnectorDNSError():
            return f"could not look up the host: {error.strerror}"
        case aiohttp.ClientResponseError():
            return "the answer is not valid HTTP"
        case OSError(errno=int(number)) if number > 0:
            return os.strerror(number).lower()
        case ValueError():
            return "the URL is not valid, or has credentials as well as an Authorization header"
    return "the connection closed before an answer"


class _Resolver:
    """A thread for each lookup. In the loop's small pool, a few slow names would hold up all the others.

    aiohttp caches the answers, and asks once at a time for each name. A lookup may outlast its request, so
    lookups have a budget of their own.
    """

    def __init__(self, lookups: Budget[str]) -> None:
        self._lookups = lookups

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_UNSPEC
    ) -> "list[ResolveResult]":
        loop, owner = asyncio.get_running_loop(), _owner.get()
        found: asyncio.Queue[list[Any] | Exception] = asyncio.Queue(1)

        def look_up() -> None:
            result: list[Any] | Exception
            try:
                result = socket.getaddrinfo(host, port, family, socket.SOCK_STREAM)
            except (OSError, ValueError) as error:
                result = error
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._lookups.add, owner, -1)
                loop.call_soon_threadsafe(found.put_nowait, result)

        if owner in self._lookups.held and not self._lookups.admits(owner, 1):
            raise OSError(None, "too many lookups are under way")
        threading.Thread(target=look_up, name="lookup", daemon=True).start()
        self._lookups.add(owner, 1)
        if isinstance(result := await found.get(), Exception):
            raise result
        flags = socket.AI_NUMERICHOST | socket.AI_NUMERICSERV
        return [
            {
                "hostname": host,
                "host": address[0],
                "port": port,
                "family": kind,
                "proto": proto,
                "flags": flags,
            }
            for place, (kind, _, proto, _, address) in enumerate(result[:100])
            if sum(each[0] == kind for each in result[:place]) < _ADDRESSES_A_FAMILY
        ]

    async def close(self) -> None:
        """A lookup cannot be interrupted, and its thread does not delay the process's exit."""
