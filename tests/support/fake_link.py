"""A `Link` with no socket under it. What it is sent is kept in `messages`, decoded."""

import itertools
import json

_ids = itertools.count(1_000_000)


def _as_line(message):
    return message + b"\n"


class FakeLink:
    address, closing, lag, heard_at, direct = "test", False, None, 0.0, -1
    encoding = staticmethod(_as_line)

    def __init__(self, share):
        self.id, self.writer, self.messages, self.closed_with = next(_ids), self, [], None
        self.pings, self.deadline, self._share = 0, None, share

    def events(self):
        return [each["event"] for each in self.messages]

    def send(self, *messages):
        self._share.fanout.send(self, list(map(_as_line, messages)))

    def send_ahead(self, message):
        self.write(message)

    def ping(self):
        self.pings += 1

    def close(self, code, reason, last_message=b""):
        self.closing, self.closed_with = True, code
        self._share.soon(self.receiver.on_closed)

    def when_drained(self, callback):
        self._share.soon(callback)

    def hold(self, size):
        self.held = size

    def set_timer(self, deadline):
        self.deadline = deadline

    def write(self, frame):
        self.messages.append(json.loads(frame))

    def queue(self, frames, sent):
        self.messages += map(json.loads, frames)
