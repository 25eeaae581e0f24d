"""Finds the channels of one app that an upgrade must send again.

An app may have hundreds of thousands, and the last look at them is in the pause. So they are compared in
runs, by loops that are inside the interpreter.
"""

from collections.abc import Iterator
from itertools import compress, takewhile
from operator import attrgetter, ne
from typing import Any

from keepwire.hub.channel import Channel

RUN = 1000
_mark = attrgetter("position", "members.changes", "replaying")
_PLAIN: Any = None, 0, {}  # That of a channel which is only its subscribers, and needs no record.


class ChannelChanges:
    def __init__(self, channels: dict[str, Channel]) -> None:
        self._channels = channels
        self._seen: set[Channel] = set()
        self._runs: list[tuple[list[Channel], list[Any]]] = []  # With their marks as sent.

    def runs(self) -> Iterator[Iterator[Channel]]:
        """For each run, those that have changed since the last call. Capture each as it comes."""
        newest_first = reversed(self._channels.values())
        new = [
            *(takewhile(lambda each: each not in self._seen, newest_first) if self._seen else newest_first)
        ]
        for channels, marks in self._runs:
            yield self._changed(channels, marks)
        for start in range(0, len(new), RUN):
            self._seen.update(channels := new[start : start + RUN])
            marks = [_PLAIN] * len(channels)
            self._runs.append((channels, marks))
            yield self._changed(channels, marks)

    def _changed(self, channels: list[Channel], marks: list[Any]) -> Iterator[Channel]:
        for at in compress(range(len(channels)), map(ne, map(_mark, channels), marks)):
            channel = channels[at]
            marks[at] = None if channel.replaying else (*_mark(channel)[:2], {})
            if self._channels.get(channel.name) is channel:
                yield channel
