"""Finds the channels of one app that an upgrade must send again.

An app may have hundreds of thousands, and the last look at them is in the pause. So they are compared in
runs, one field at a time, by loops that are inside the interpreter and make no object.
"""

from collections.abc import Iterator
from itertools import compress, takewhile
from operator import attrgetter, is_not

from keepwire.hub.channel import Channel
from keepwire.protocol.outbound import Position

RUN = 1000
_position, _replaying = attrgetter("position"), attrgetter("replaying")


class ChannelChanges:
    def __init__(self, channels: dict[str, Channel]) -> None:
        self._channels = channels
        self._seen: set[Channel] = set()
        self._runs: list[_Run] = []

    def runs(self) -> Iterator[Iterator[Channel]]:
        """For each run, those that have changed since the last call. Capture each as it comes."""
        newest_first = reversed(self._channels.values())
        new = [
            *(takewhile(lambda each: each not in self._seen, newest_first) if self._seen else newest_first)
        ]
        for run in self._runs:
            yield filter(self._is_open, run.changed())
        for start in range(0, len(new), RUN):
            self._seen.update(channels := new[start : start + RUN])
            self._runs.append(run := _Run(channels))
            yield filter(self._is_open, run.changed())

    def _is_open(self, channel: Channel) -> bool:
        return self._channels.get(channel.name) is channel


class _Run:
    """Some channels, and what was sent of them. One that is only its subscribers needs no record."""

    def __init__(self, channels: list[Channel]) -> None:
        self._channels = channels
        self._positions: dict[Channel, Position | None] = dict.fromkeys(channels)
        self._member_changes = {each: 0 for each in channels if each.kind.presence}
        self._replaying: list[Channel] = []

    def changed(self) -> Iterator[Channel]:
        channels, were_replaying, self._replaying = self._channels, self._replaying, []
        moved = compress(channels, map(is_not, map(_position, channels), self._positions.values()))
        joined = [each for each, sent in self._member_changes.items() if each.members.changes != sent]
        for channel in dict.fromkeys((*moved, *joined, *were_replaying, *filter(_replaying, channels))):
            self._positions[channel] = channel.position
            if channel.kind.presence:
                self._member_changes[channel] = channel.members.changes
            if channel.replaying:
                self._replaying.append(channel)
            yield channel
