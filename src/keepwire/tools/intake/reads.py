"""A query, within the app's limits on how many run at once, how far they reach and how long they take."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from urllib.parse import parse_qsl

import aiohttp
import msgspec
from aiohttp import web

from keepwire.settings.tenancy import App
from keepwire.tools.intake import logsql, spans
from keepwire.tools.intake.backends import Backends, failure, unavailable
from keepwire.tools.intake.bodies import MemoryLease
from keepwire.tools.intake.health import Monitor
from keepwire.tools.intake.ledger import Ledger
from keepwire.tools.intake.refusals import Refused
from keepwire.tools.intake.routes import TIME_RANGE, Read

_MAX_FORM = 64 * 1024
_MAX_PARAMETERS = 200
_TAIL_CHECK_EVERY = 0.5
_REPEATABLE = {"match[]", "field", "extra_filters", "extra_stream_filters"}


class Reader:
    def __init__(self, backends: Backends, monitor: Monitor) -> None:
        self._backends = backends
        self._monitor = monitor

    async def read(
        self,
        request: web.BaseRequest,
        route: Read,
        app: App,
        ledger: Ledger,
        lease: MemoryLease,
        may_go_on: Callable[[], bool],
    ) -> web.StreamResponse:
        given = _allowed(route, request.rel_url.raw_query_string, await lease.read(request, _MAX_FORM))
        if route.signal == "logs":
            given = logsql.checked(route, given)
        parameters = spans.bounded(route, given, app.max_query_range)
        if route.target.endswith("/tail"):
            return await self._tail(request, route, parameters, app, ledger, may_go_on)
        if route.signal == "logs" and "start" not in dict(given) and "_time" in dict(given).get("query", ""):
            await self._check_time_filter(dict(parameters), app)
        parameters.append(("timeout", f"{math.ceil(app.query_timeout)}s"))
        if "match[]" in route.parameters and await self._monitor.labels_would_leak():
            raise unavailable("metrics", "-search.ignoreExtraFiltersAtLabelsAPI would mix tenants' labels")
        response = web.StreamResponse()
        # A client that leaves does not end this: the back end goes on working, so its turn stays taken.
        async with _turn(app, ledger):
            if request.transport is None:
                raise Refused("too_many_queries", "the client gave up waiting")
            try:
                async with asyncio.timeout(app.query_timeout):
                    async with await self._backends.read(app.identity, route, parameters) as answer:
                        await _begin(answer, route, request, response)
                        while chunk := await answer.content.readany():
                            await response.write(chunk)
            except (TimeoutError, aiohttp.ClientError, ConnectionError) as error:
                if response.prepared:
                    _cut_short(request, ledger)
                elif isinstance(error, TimeoutError):
                    raise Refused("query_timeout", f"a query may take {app.query_timeout:g} s") from None
                else:
                    raise unavailable(route.signal, type(error).__name__) from None
        ledger.take("queries", 1)
        return response

    async def _check_time_filter(self, parameters: dict[str, str], app: App) -> None:
        """The start that we gave the query must not cut its own `_time` filter short in silence."""
        try:
            async with (
                asyncio.timeout(app.query_timeout),
                await self._backends.read(
                    app.identity, TIME_RANGE, [("query", parameters["query"])]
                ) as answer,
            ):
                if answer.status == 400:  # The query will get the reason, unless the store lacks this path.
                    return
                if answer.status != 200:
                    raise unavailable("logs", f"it answered {answer.status}")
                found = msgspec.json.decode(await answer.content.read(1024), type=spans.FilterRange)
        except (TimeoutError, aiohttp.ClientError, msgspec.DecodeError) as error:
            raise unavailable("logs", type(error).__name__) from None
        spans.check_filter(found, parameters["start"], app.max_query_range)

    async def _tail(
        self,
        request: web.BaseRequest,
        route: Read,
        parameters: list[tuple[str, str]],
        app: App,
        ledger: Ledger,
        may_go_on: Callable[[], bool],
    ) -> web.StreamResponse:
        """Tails are counted apart from queries, which they would otherwise keep waiting for good."""
        if ledger.tails >= app.max_queries:
            raise Refused("too_many_queries", f"this app may tail {app.max_queries} queries at once")
        ledger.tails += 1
        response = web.StreamResponse(headers={"X-Accel-Buffering": "no"})
        try:
            async with asyncio.timeout(app.query_timeout):
                answer = await self._backends.read(app.identity, route, parameters)
            async with answer:
                async with asyncio.timeout(app.query_timeout):
                    await _begin(answer, route, request, response)
                while request.transport and may_go_on() and not answer.content.at_eof():
                    chunk = b""
                    with suppress(TimeoutError):
                        async with asyncio.timeout(_TAIL_CHECK_EVERY):
                            chunk = await answer.content.readany()
                    async with asyncio.timeout(app.query_timeout):
                        await response.write(chunk)
        except (TimeoutError, aiohttp.ClientError, ConnectionError) as error:
            if not response.prepared:
                raise unavailable("logs", type(error).__name__) from None
            _cut_short(request, ledger)
        finally:
            ledger.tails -= 1
        ledger.take("queries", 1)
        return response


def _cut_short(request: web.BaseRequest, ledger: Ledger) -> None:
    """Half an answer must not look like a whole one."""
    ledger.counts["refusals", "answer_cut_short"] += 1
    if request.transport:
        request.transport.abort()


def _allowed(route: Read, query: str, form: bytes) -> list[tuple[str, str]]:
    try:
        pairs = parse_qsl(f"{form.decode(errors='replace')}&{query}", max_num_fields=_MAX_PARAMETERS)
    except ValueError:
        raise Refused("bad_query", f"a query may have {_MAX_PARAMETERS} parameters") from None
    kept: dict[object, tuple[str, str]] = {}
    for place, (name, value) in enumerate(pairs):
        if name in route.parameters:
            if name == "limit" and not (value.isascii() and value.isdigit()):  # -1 crashes VictoriaTraces.
                raise Refused("bad_query", "limit must be a whole number, and not negative")
            kept.setdefault(place if name in _REPEATABLE else name, (name, value))
    return list(kept.values())


@asynccontextmanager
async def _turn(app: App, ledger: Ledger) -> AsyncIterator[None]:
    """Waits, because a dashboard sends all of its queries at once."""
    try:
        async with asyncio.timeout(app.query_timeout), ledger.query_ended:
            await ledger.query_ended.wait_for(lambda: ledger.queries < app.max_queries)
            ledger.queries += 1
    except TimeoutError:
        raise Refused("too_many_queries", f"this app may run {app.max_queries} queries at once") from None
    try:
        yield
    finally:
        ledger.queries -= 1
        async with ledger.query_ended:
            ledger.query_ended.notify_all()


async def _begin(
    answer: aiohttp.ClientResponse, route: Read, request: web.BaseRequest, response: web.StreamResponse
) -> None:
    is_unknown_trace = (route.signal, answer.status, answer.content_type) == (
        "traces",
        404,
        "application/json",
    )
    if answer.status != 200 and not is_unknown_trace:
        raise await failure(answer, route.signal, "bad_query")
    response.set_status(answer.status)
    response.content_type = answer.content_type
    response.headers["X-Content-Type-Options"] = "nosniff"
    await response.prepare(request)
