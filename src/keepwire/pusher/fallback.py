"""The requests of pusher-js's HTTP fallbacks: `/pusher/app/KEY/SERVER/SESSION/` and an action."""

import re
from functools import partial
from hashlib import blake2b
from ipaddress import ip_network

from msgspec.json import Decoder

from keepwire.hub.state import AppState
from keepwire.net import xhr
from keepwire.net.http import HttpError, Request, response
from keepwire.net.http_link import Answer, Router, Switch
from keepwire.net.passage import Passage
from keepwire.net.stream import Stream, StreamTable
from keepwire.net.xhr import Collector, Mailbox, XhrLink
from keepwire.protocol import inbound, outbound
from keepwire.protocol.names import Invalid
from keepwire.protocol.signing import parse_query
from keepwire.pusher.admission import Rejection, admit, find_app
from keepwire.pusher.gateway import Gateway
from keepwire.pusher.session import Session

PATH = re.compile(r"/pusher/app/([^/]*)/([0-9]{1,3})/([A-Za-z0-9_-]{8,64})/(xhr|xhr_streaming|xhr_send)")
_MAX_MESSAGES = 100  # In one request. pusher-js sends one.
_MESSAGES = Decoder(list[str])
_SENT = b"HTTP/1.1 204 No Content\r\nAccess-Control-Allow-Origin: *\r\n\r\n"


class Fallback:
    def __init__(self, gateway: Gateway, streams: StreamTable, passage: Passage) -> None:
        self._gateway, self._streams, self._passage = gateway, streams, passage

    async def answer(self, router: Router, request: Request, found: re.Match[str], query: str) -> Answer:
        gateway, (key, server, session, action) = self._gateway, found.groups()
        try:
            app = find_app(gateway, request, key)
            if not request.connection.claim(app.share) and action != "xhr_send":
                raise HttpError(
                    503, "descriptor_limit", "this account has all of the connections that it may", 15
                )
            if (owner := self._passage.worker_for(int(server))) != self._passage.index:
                return self._passage.to(owner, request, router)
            if not gateway.hub.scheduler.may_go_on(app.share):
                await gateway.wait_for_turn(app)
            address, given = gateway.proxies.client_address(request), dict(parse_query(query))
            name = _name(app, server, session, address)
            mark = (given.get("n", "") + given.get("t", ""))[:40]
            if action == "xhr_send":
                return self._send(name, mark, request.body)
            if name not in self._streams.by_key:
                await admit(gateway, request, app)
        except Rejection as error:
            router.count_refusal(error, request, request.peer)
            lines = xhr.rejection(error.status, str(error), outbound.error(error.status, str(error)))
            return response(lines, 200, xhr.CONTENT_TYPE, xhr.HEADERS)
        except HttpError as error:
            return HttpError(error.status, error.cause, str(error), error.retry_after, xhr.HEADERS)

        def take_over(stream: Stream, _: bytes) -> None:
            collector = Collector.begin(stream, router, request.head, streaming=action == "xhr_streaming")
            opened = partial(Session.open, gateway, app)
            mailbox = self._streams.by_key.get(name) or Mailbox.open(
                stream, address, name, int(server), opened
            )
            assert isinstance(mailbox, Mailbox)
            _collect(app, mailbox, collector, mark)

        return Switch(take_over)

    def _send(self, name: bytes, mark: str, body: bytes) -> bytes:
        mailbox = self._streams.by_key.get(name)
        if (
            not (isinstance(mailbox, Mailbox) and isinstance(link := mailbox.handler, XhrLink))
            or link.closing
        ):
            message = "this server has no such session; a balancer must keep each client on one machine"
            raise HttpError(404, "unknown_session", message)
        try:
            messages = inbound.decode(_MESSAGES, body, "the body")
        except Invalid as error:
            raise HttpError(400, "bad_message", str(error)) from None
        if len(messages) > _MAX_MESSAGES:
            raise HttpError(413, "body_too_large", f"a request may have {_MAX_MESSAGES} messages")
        if mailbox.hear(mark):
            link.take([each.encode() for each in messages])
        return _SENT


def _collect(app: AppState, mailbox: Mailbox, collector: Collector, mark: str) -> None:
    if not mailbox.hear(mark):
        reason = "a request came again, so its first answer may be lost; connect again"
        app.monitor.count_refusal("repeated_poll", reason)
        collector.end(xhr.goodbye(4200, reason))
        mailbox.abort()
    elif mailbox.collector:
        collector.end(xhr.goodbye(2010, "another request is collecting for this session"))
    else:
        mailbox.attach(collector)
        collector.resume()


def _name(app: AppState, server: str, session: str, address: str) -> bytes:
    """The client chose its id, and pusher-js puts only 50 bits into it. So it holds in one network alone."""
    prefix = 32 if ":" in address else 16
    network = address if address == "unix" else ip_network((address.partition("%")[0], prefix), strict=False)
    return blake2b(f"{server} {session} {network} {app.id}".encode(), digest_size=16).digest()
