"""Feeds the two parsers without sockets, and records what they make of it. The fuzzers use these too."""

from itertools import pairwise
from types import SimpleNamespace

from keepwire.net.http_connection import HttpConnection
from keepwire.net.websocket import WebSocket
from keepwire.net.wheel import Wheel
from keepwire.settings.server import Settings

SETTINGS = Settings()
BODY_LIMIT = 100_000


def split(wire, cuts):
    edges = sorted({0, len(wire), *(cut for cut in cuts if cut < len(wire))})
    return [wire[start:end] for start, end in pairwise(edges)]


class _Recorder:
    def __init__(self):
        reactor = SimpleNamespace(settings=SETTINGS, now=1.0, wheel=Wheel(1.0), inbox_reserved=0)
        reactor.answers, reactor.half_read, reactor.half_read_size = {}, {}, 0
        reactor.soon = lambda callback: None
        super().__init__(reactor, 1, -1, "test")
        self.seen = []

    @classmethod
    def read(cls, pieces):
        self = cls()
        for piece in pieces:
            if not self.closing:
                self.on_data(piece)
        return self.seen


class FrameRecorder(_Recorder, WebSocket):
    """Sees ("text" | "binary", payload), ("sent", frame) and ("close", code)."""

    def on_message(self, payload, is_text):
        self.seen.append(("text" if is_text else "binary", payload))

    def write(self, frame):
        self.seen.append(("sent", frame))

    def close(self, code, reason, last_frame=b""):
        self.seen.append(("close", code))
        self.closing = True


class RequestRecorder(_Recorder, HttpConnection):
    """Sees (method, target, headers, body) for each request, and the status of a refusal."""

    def body_limit(self, head, target):
        return BODY_LIMIT

    def on_request(self, head, target, body):
        self.seen.append((head.method, target, head.headers, body))
        self.handling = None

    def on_refusal(self, error):
        self.seen.append(error.status)
        self.closing = True

    def _send(self, response):
        pass
