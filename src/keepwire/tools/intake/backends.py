"""The only code that talks to VictoriaMetrics, VictoriaLogs and VictoriaTraces.

A request to them is built from the app's id and from the tables in `routes`. No path, parameter or header
of the client's is passed on unless it was asked for by name.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple
from urllib.parse import urlencode

import aiohttp
from yarl import URL

from keepwire.logs import log
from keepwire.settings.intake import Intake
from keepwire.tools.intake.refusals import Refused
from keepwire.tools.intake.routes import Read, Signal, Write

TENANT_LABEL = "kw_tenant"
Pairs = Iterable[tuple[str, str]]

_DELETE = "/api/v1/admin/tsdb/delete_series"
_SLICE = 256 * 1024
_ABOUT_THE_CONTENT = (400, 413, 422)
# These are 400s too. After a quote or a bracket come the client's own words, which may say anything.
_WRONG_ADDRESS = re.compile(r'[^"[]*(unsupported path|unsupported URL|cannot parse path|auth error)')
_NO_MEMORY = re.compile(r"not enough memory for processing \d+ data points")
_PRIVATE = re.compile(
    r'remoteAddr[:=] ?"[^"]*"[;,]? ?|requestURI[:=] ?\S+ ?|\b\d+(\.\d+){3}:\d+|\[[0-9a-f:]+:[0-9a-f:]+\]:\d+'
)


class BackendTenant(NamedTuple):
    """An app's numeric account and project, for the back ends that identify tenants by number."""

    account: int
    project: int

    @classmethod
    def of(cls, identity: str) -> "BackendTenant":
        """Stored data depends on this, so it can never change."""
        if re.fullmatch(r"[1-9][0-9]{0,9}", identity) and int(identity) < 2**32:
            return cls(int(identity), 0)
        digest = hashlib.sha256(identity.encode()).digest()
        return cls(int.from_bytes(digest[:4]), int.from_bytes(digest[4:8]) | 1)


class _Upload(aiohttp.BytesPayload):
    """aiohttp closes a connection only once it has sent all, which it never has if the back end is stuck."""

    async def write_with_length(self, writer: Any, content_length: int | None) -> None:
        transport, body, self._value = writer.transport, memoryview(self._value), b""
        try:
            transport.set_write_buffer_limits(high=1, low=0)  # At 0, TLS would pause for good.
            for start in range(0, len(body), _SLICE):
                await writer.write(body[start : start + _SLICE])
            await writer.drain()
        except BaseException:
            transport.abort()
            raise
        finally:
            del body  # A traceback may keep this frame.


class Backends:
    def __init__(self, settings: Intake) -> None:
        self._cluster = settings.metrics_cluster
        self.bases: dict[str, str] = {}  # By signal, and for reads by signal + "_read" where that is set.
        for name in ("metrics", "logs", "traces", "metrics_read", "logs_read", "traces_read"):
            if url := getattr(settings, f"{name}_url"):
                self.bases[name] = str(URL(url).with_query(None).with_fragment(None)).rstrip("/")
        # No limit here: requests are bounded for each app, and a shared pool would let one starve the rest.
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=15),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept-Encoding",),
        )

    def require(self, signal: Signal) -> None:
        if signal not in self.bases:
            raise Refused("not_found", f"this server has no back end for {signal}")

    async def write(
        self, identity: str, route: Write, body: bytes, parameters: Pairs, headers: Mapping[str, str]
    ) -> None:
        url, policy = self._address(identity, route, parameters)
        try:
            async with self.session.post(
                url, data=_Upload(body), headers={**headers, **policy}, allow_redirects=False
            ) as answer:
                if answer.status not in (200, 204):
                    raise await failure(answer, route.signal, "backend_rejected")
                await answer.content.read(1024)
        except aiohttp.ClientError as error:
            raise unavailable(route.signal, type(error).__name__) from None

    async def read(self, identity: str, route: Read, parameters: Pairs) -> aiohttp.ClientResponse:
        if route.signal == "traces":  # The Jaeger API looks only at the URL.
            url, policy = self._address(identity, route, parameters)
            return await self.session.get(url, headers=policy, allow_redirects=False)
        url, policy = self._address(identity, route, ())
        headers = {"Content-Type": "application/x-www-form-urlencoded", **policy}
        form = urlencode(list(parameters), errors="replace").encode()
        return await self.session.post(url, data=form, headers=headers, allow_redirects=False)

    async def purge(self, identity: str, signal: Signal) -> aiohttp.ClientResponse:
        """Asks the back end to delete all that an app has stored."""
        base = self.bases.get(f"{signal}_read") or self.bases[signal]
        (account, project), headers = BackendTenant.of(identity), {}
        if signal != "metrics":
            path, form = "/delete/run_task", {"filter": "*"}
            headers = {"AccountID": str(account), "ProjectID": str(project)}
        elif self._cluster:
            path, form = f"/delete/{account}:{project}/prometheus{_DELETE}", {"match[]": '{__name__!=""}'}
        else:
            path, form = (
                _DELETE,
                {"match[]": f"{{{TENANT_LABEL}={json.dumps(identity, ensure_ascii=False)}}}"},
            )
        return await self.session.post(
            URL(base + path, encoded=True), data=form, headers=headers, allow_redirects=False
        )

    def _address(self, identity: str, route: Write | Read, parameters: Pairs) -> tuple[URL, dict[str, str]]:
        reading, query, headers = isinstance(route, Read), list(parameters), {}
        base = (reading and self.bases.get(f"{route.signal}_read")) or self.bases[route.signal]
        account, project = BackendTenant.of(identity)
        if route.signal != "metrics":
            headers = {"AccountID": str(account), "ProjectID": str(project)}
        elif self._cluster:
            base += f"/{'select' if reading else 'insert'}/{account}:{project}/prometheus"
        else:
            query.append(("extra_label", f"{TENANT_LABEL}={identity}"))
        address = f"{base}{route.target}?{urlencode(query, errors='replace')}".removesuffix("?")
        return URL(address, encoded=True), headers


def unavailable(signal: Signal, why: str) -> Refused:
    log.occasionally("a back end is unavailable", signal=signal, why=why)
    return Refused("backend_down", f"the store for {signal} is unavailable; try again")


async def failure(answer: aiohttp.ClientResponse, signal: Signal, cause: str) -> Refused:
    """`cause` applies if the client was at fault. Addresses are removed from the back end's message."""
    text = (await answer.content.read(16 * 1024)).decode(errors="replace")
    if found := re.search(r'"error":"((?:[^"\\]|\\.)*)', text):
        text = re.sub(r'\\(["\\])', r"\1", found[1])
    text = " ".join(_PRIVATE.sub("", text).split())
    if answer.status not in _ABOUT_THE_CONTENT or _WRONG_ADDRESS.match(text):
        return unavailable(signal, f"it answered {answer.status}")
    if cause == "bad_query" and _NO_MEMORY.search(text):  # Other queries may hold the memory.
        return Refused("too_many_queries", "the store has no memory to spare; try again, or ask for less")
    return Refused(cause, f"the store for {signal} says: {text[:500]}")
