"""Feeds the two parsers without sockets, and records what they make of it. The fuzzers use these too."""

from itertools import pairwise
from types import SimpleNamespace

from keepwire.net import frames
from keepwire.net.http_link import HttpLink
from keepwire.net.websocket import WebSocket
from keepwire.settings.server import Settings

SETTINGS = Settings()
BODY_LIMIT = 100_000


def split(wire, cuts):
    edges = sorted({0, len(wire), *(cut for cut in cuts if cut < len(wire))})
    return [wire[start:end] for start, end in pairwise(edges)]


def _ignore(*_):
    pass


class _Recorder:
    """Stands on both sides of a parser: as its stream, and as the receiver or router above it."""

    address, outbox, closing, reading, direct = "test", None, False, True, 0
    set_timer = set_reading = discard_queued = hold = _ignore

    def __init__(self):
        self.owner = SimpleNamespace(fanout=SimpleNamespace(replies={}, reply=_ignore), soon=_ignore)
        self.table = SimpleNamespace(
            settings=SETTINGS,
            scheduler=SimpleNamespace(now=1.0, step_is_over=False, strangers=None, share_of_address=_ignore),
            unfinished_requests=SimpleNamespace(sizes={}),
            unfinished_messages=SimpleNamespace(sizes={}),
        )
        self.seen = []

    def finish(self):
        self.closing = True

    @classmethod
    def read(cls, pieces):
        self = cls()
        for piece in pieces:
            if not self.closing:
                self.handler.on_data(piece)
        return self.seen


class FrameRecorder(_Recorder):
    """Sees ("text" | "binary", payload), ("sent", frame) and ("close", code)."""

    on_error = on_closing = _ignore

    def __init__(self):
        super().__init__()
        WebSocket(self).receiver = self

    def on_message(self, payload, is_text):
        self.seen.append(("text" if is_text else "binary", payload))

    def on_heartbeat(self):
        return True

    def write_ahead(self, frame):
        is_close = frame[0] & 0x0F == frames.CLOSE
        self.seen.append(("close", int.from_bytes(frame[2:4])) if is_close else ("sent", frame))


class RequestRecorder(_Recorder):
    """Sees (method, target, headers, body) for each request, and the status of a refusal."""

    def __init__(self):
        super().__init__()
        HttpLink(self, self)

    def take_usual(self, link, data):
        return False

    def body_limit(self, request):
        return BODY_LIMIT

    def route(self, request, respond):
        self.seen.append((request.head.method, request.target, request.head.headers, request.body))
        self.handler.handling = None

    def count_refusal(self, error, request, peer):
        self.seen.append(error.status)
        self.closing = True
