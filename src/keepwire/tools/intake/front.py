"""Takes each request through the same steps: its route, its token, its account's state, its limits."""

import asyncio
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import cast
from urllib.parse import quote

from aiohttp import web

from keepwire.limits.bucket import Bucket
from keepwire.logs import log
from keepwire.settings.intake import Intake, TokenKind
from keepwire.tools.intake import bodies, routes
from keepwire.tools.intake.access import Access, Grant
from keepwire.tools.intake.agents import Agent
from keepwire.tools.intake.backends import Backends, BackendTenant
from keepwire.tools.intake.connections import Connection, Connections
from keepwire.tools.intake.decoding import JSON, PROTOBUF, is_json
from keepwire.tools.intake.formats import otlp
from keepwire.tools.intake.ledger import NOBODY, Ledger, Ledgers
from keepwire.tools.intake.reads import Reader
from keepwire.tools.intake.refusals import Refused, status_and_headers
from keepwire.tools.intake.routes import Fixed, Read, Route, Write
from keepwire.tools.intake.writes import BUDGETED, Writer, check_format

# No status makes every agent back off, but all wait for an answer. So refusals beyond this rate are delayed.
_REFUSAL_PACE = Bucket(per_second=2, burst=100)
_HOLD = 1.0
_READER_PATIENCE = 30.0
_VALIDATE = "/validate-token"


@dataclass(slots=True)
class _RequestContext:
    request: web.BaseRequest
    connection: Connection
    ledger: Ledger
    route: Route | None = None
    agent: Agent | None = None


@dataclass
class Front:
    settings: Intake
    access: Access
    ledgers: Ledgers
    backends: Backends
    writer: Writer
    reader: Reader
    memory: bodies.Memory
    connections: Connections

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        context = _RequestContext(request, cast(Connection, request.protocol), self.ledgers[NOBODY])
        context.connection.begin(request)
        refused = None
        try:
            response = await self._serve(context)
        except Refused as error:
            refused = Refused(error.cause, error.message, error.retry_after)  # Its traceback holds the body.
        except Exception:  # noqa: BLE001 - a 500 would make some agents discard their data.
            log.exception("a request failed", path=request.rel_url.raw_path[:100])
            refused = Refused("internal", "something went wrong here; try again")
        self.connections.release(context.connection, refused=refused is not None)
        if refused:
            response = await self._refuse(context, refused)
        if await self._send(context, response):
            context.connection.idle = request.content.is_eof()
        return response

    async def _send(self, context: _RequestContext, response: web.StreamResponse) -> bool:
        if self.connections.draining or not context.request.content.is_eof():
            response.force_close()
        try:
            async with asyncio.timeout(_READER_PATIENCE):
                await response.prepare(context.request)
                await response.write_eof()
        except (ConnectionError, TimeoutError):
            self.connections.drop(context.connection)
            return False
        return True

    async def _serve(self, context: _RequestContext) -> web.StreamResponse:
        request, path = context.request, context.request.rel_url.raw_path
        if path == "/up":
            return web.Response(text="OK\n")
        if path == "/heartbeat":
            return self._heartbeat(self._identify(context))
        if path == _VALIDATE:
            return await self._validate(context)
        route = context.route = routes.find(path)
        grant = self._identify(context)
        if route is None:
            raise Refused("not_found", "the intake has no such path")
        role: TokenKind = (
            route.role if isinstance(route, Fixed) else "read" if isinstance(route, Read) else "write"
        )
        self.access.check(grant, role)
        self.backends.require(route.signal)
        if isinstance(route, Fixed):
            await bodies.discard(request, self.settings.max_body_size)
            return web.json_response(
                route.body, headers=routes.ELASTICSEARCH_HEADERS if role == "write" else None
            )
        if isinstance(route, Write) and request.method in ("GET", "HEAD"):
            # A health check, or a vmagent asking whether it may send zstd.
            return web.Response(text="1" if "get_vm_proto_version" in request.query else "OK\n")
        if isinstance(route, Write) and route.labels and request.method == "DELETE":
            return web.Response(status=202)  # It asks that a push be repeated no more, and none ever is.
        if request.method not in (("POST", "PUT") if role == "write" else ("GET", "POST")):
            raise Refused("bad_method", f"this path takes {'POST' if role == 'write' else 'GET or POST'}")
        return await self._pass_on(context, route, grant)

    async def _pass_on(
        self, context: _RequestContext, route: Write | Read, grant: Grant
    ) -> web.StreamResponse:
        request, ledger, role = context.request, context.ledger, grant.role
        if ledger.requests[role] >= self.settings.max_app_requests:
            raise Refused("busy", f"this app has {self.settings.max_app_requests} requests in progress")
        ledger.requests[role] += 1
        self.connections.protect(context.connection)
        try:
            with bodies.MemoryLease(self.memory, ledger) as lease:
                lease.check_account()
                if isinstance(route, Read):
                    may_go_on = partial(self._may_go_on, request)
                    return await self.reader.read(
                        request, route, grant.policy.settings, ledger, lease, may_go_on
                    )
                await self.access.take_turn(grant)
                response = await self.writer.write(request, route, grant.policy, ledger, lease)
                if route.format == "bulk":  # Its answer can be large, so it goes while it is paid for.
                    await self._send(context, response)
                return response
        finally:
            ledger.requests[role] -= 1

    def _may_go_on(self, request: web.BaseRequest) -> bool:
        """For a request that has no end of its own."""
        try:
            self.access.check(self.access.identify(request.headers["Authorization"]), "read")
        except Refused:
            return False
        return not self.connections.draining

    def _identify(self, context: _RequestContext) -> Grant:
        headers = context.request.headers
        grant = self.access.identify(headers.get("Authorization", ""))
        context.ledger = self.ledgers.of(grant.policy)
        context.agent = context.ledger.agents[grant.token]
        context.agent.note_request(time.time(), headers.get("User-Agent", ""))
        if context.request.rel_url.raw_path == "/heartbeat":
            context.agent.last_heartbeat = context.agent.last_used
        return grant

    def _heartbeat(self, grant: Grant) -> web.Response:
        """For people and their scripts, not for agents, so it can say 402."""
        policy, account = grant.policy, grant.policy.quota.account
        if not account or time.time() < policy.quota.expires_at:
            self.access.check_active(policy)
            return web.Response(text="OK\n")
        outcome = "refused until it is renewed"
        if time.time() < (cut_off_at := self.access.cut_off_at(policy)):
            self.access.check_active(policy)
            last = datetime.fromtimestamp(min(cut_off_at, 2**37), UTC)
            outcome = f"still taken until {last:%Y-%m-%d %H:%M} UTC"
        text = f"this app's plan expired on {account.expires}; telemetry is {outcome}\n"
        return web.Response(status=402, text=text, headers={"X-Keepwire-Cause": "plan_expired"})

    async def _validate(self, context: _RequestContext) -> web.Response:
        """For nginx's auth_request, which sends the headers of a write and not its body."""
        headers = context.request.headers
        path = headers.get("X-Original-URI", "/api/v1/write").partition("?")[0]
        route = context.route = routes.WRITES.get(path)
        grant = self._identify(context)
        if route is None:
            raise Refused("not_found", "the intake has no such path to write to")
        self.access.check(grant, "write")
        await self.access.take_turn(grant)
        check_format(route, headers)
        if route.format == "otlp" and is_json(headers):  # The back ends do not take it.
            raise Refused("unsupported", "OTLP in JSON is not supported here; use the protocol http/protobuf")
        self.writer.daily.check(grant.policy, BUDGETED[route.signal])
        bodies.check_length(_original_length(context.request), self.settings.max_body_size)
        account, project = BackendTenant.of(grant.policy.identity)
        identity = {
            "Tenant": quote(grant.policy.identity, safe=""),
            "Account": account,
            "Project": project,
        }
        return web.Response(
            status=204, headers={f"X-Keepwire-{key}": str(each) for key, each in identity.items()}
        )

    async def _refuse(self, context: _RequestContext, refused: Refused) -> web.Response:
        request, ledger, route = context.request, context.ledger, context.route
        for_nginx = request.rel_url.raw_path == _VALIDATE
        if refused.cause != "slow_body":
            await bodies.discard(request, 4 * self.settings.max_body_size)
        size = _original_length(request) if for_nginx else request.content.total_bytes
        ledger.counts["refusals", refused.cause] += 1
        ledger.counts["refused_bytes", refused.cause] += size
        if context.agent:
            context.agent.note_refusal(time.time(), refused)
        if (refusal_bucket := _REFUSAL_PACE.take(ledger.refusal_bucket, time.monotonic())) is None:
            await bodies.hold(request, _HOLD)
        else:
            ledger.refusal_bucket = refusal_bucket

        status, headers = status_and_headers(refused, route, self.settings)
        if for_nginx:  # It turns any status but 401 and 403 into 500.
            headers |= {"X-Keepwire-Status": str(status), "X-Keepwire-Reason": refused.message}
            return web.Response(status=401 if status == 401 else 403, headers=headers)
        if isinstance(route, Read):
            answer = {"status": "error", "errorType": refused.cause, "error": refused.message}
            return web.json_response(answer, status=status, headers=headers)
        kind = JSON if is_json(request.headers) else request.headers.get("Content-Type")
        if isinstance(route, Write) and route.format == "otlp" and kind in (JSON, PROTOBUF):
            body = otlp.failure(refused.message, in_json=kind == JSON)
            return web.Response(status=status, body=body, content_type=kind, headers=headers)
        return web.Response(status=status, text=f"{refused.message}\n", headers=headers)


def _original_length(request: web.BaseRequest) -> int:
    text = request.headers.get("X-Original-Length", "")
    return int(text) if text.isascii() and text.isdigit() and len(text) < 12 else 0
