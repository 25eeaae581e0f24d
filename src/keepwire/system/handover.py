"""Moving descriptors and state from an old process to a new one, with exactly one owner at all times.

    NEW                          OLD
    HELLO (formats, info)   ->
                            <-   WELCOME (format)
                            <-   COPY (state, fds)     any number of times, while OLD serves
    APPLIED                 ->
                            <-   FINAL (state, fds)    OLD is frozen from here
    takes the token, COMMITTED ->

NEW must neither read, write nor shut down anything it received until it has committed.

Ownership is decided by the token alone, never by a message or a timeout. The token is an anonymous
append-only file: NEW appends "commit", anybody else appends "abort", and the first entry wins. So both
processes and the keeper read the same result, however often and however late they ask.
"""

import contextlib
import fcntl
import json
import os
import socket
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from keepwire.system.errors import UpgradeError
from keepwire.system.packets import PACKET_BYTES, Kind, Message, PacketSocket, close_all

_ABORT, _COMMIT = b"a", b"c"


class End(NamedTuple):
    link: int
    token: int


class Greeting(NamedTuple):
    format: int
    info: dict[str, Any]


class Batch(NamedTuple):
    state: bytes
    fds: list[int]
    final: bool


def open_ends() -> tuple[End, End]:
    """The old process's end and the new one's, for one attempt. All four descriptors are the caller's."""
    with contextlib.ExitStack() as on_failure:
        old, new = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        on_failure.enter_context(old)
        on_failure.enter_context(new)
        token = _anonymous_file()
        on_failure.callback(os.close, token)
        fcntl.fcntl(token, fcntl.F_SETFL, os.O_APPEND)
        os.write(token, b"?")  # Allocates the page now, so that voting cannot run out of space.
        other_token = os.dup(token)
        on_failure.pop_all()
    return End(old.detach(), token), End(new.detach(), other_token)


def _anonymous_file() -> int:
    with contextlib.suppress(AttributeError, OSError):  # Some builds and sandboxes lack it.
        return os.memfd_create("upgrade-token")
    import tempfile  # It brings 2 MB of compressors with it, which the holder would feel.

    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _vote(token: int, vote: bytes) -> bool:
    os.write(token, vote)
    return os.pread(token, 1, 1) == vote


def claim(token: int) -> bool:
    """Abort the attempt. True if the new process has not committed, and now never can."""
    return _vote(token, _ABORT)


def _expect(sock: PacketSocket, message: Message, *kinds: Kind) -> Message:
    if message.kind not in kinds:
        close_all(message.fds)
        raise UpgradeError(f"{sock.peer} sent message {message.kind} when {kinds[0].name} was due")
    return message


def _report(sock: PacketSocket, kind: Kind, text: str = "") -> None:
    with contextlib.suppress(UpgradeError):
        sock.queue(kind, text.encode(errors="replace")[:PACKET_BYTES])
        sock.flush()


class GivingSide:
    """The old process's side, apart from how it waits. It owns the descriptors of `end`."""

    def __init__(self, end: End) -> None:
        os.set_inheritable(end.token, False)
        self._socket = PacketSocket(end.link, "the new process")
        self._token = end.token
        self._still_owner: bool | None = None

    def finish(self, state: bytes, fds: Sequence[int] = (), timeout: float = 2.0) -> None:
        """Send the last batch, blocking. Returns if the new process owns everything, else raises."""
        try:
            self._socket.queue(Kind.FINAL, state, fds)
            self._socket.exchange(timeout)
        except BaseException:
            if self.abort():
                raise
        else:
            if self.abort():
                raise UpgradeError("the new process answered without committing")

    def abort(self) -> bool:
        """Take the token. True if this process is still the owner."""
        if self._still_owner is None:
            self._still_owner = claim(self._token)
        return self._still_owner

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            self.abort()
            self._socket.close()
            os.close(self._token)

    def _welcome(self, message: Message, formats: Sequence[int]) -> Greeting:
        """Agree on the highest common format."""
        hello = json.loads(_expect(self._socket, message, Kind.HELLO).body)
        common = set(formats).intersection(hello["formats"])
        if not common:
            reason = (
                f"no common state format: the old process writes {sorted(formats)}, "
                f"the new one reads {sorted(hello['formats'])}"
            )
            _report(self._socket, Kind.FAILED, reason)
            raise UpgradeError(reason)
        _report(self._socket, Kind.WELCOME, json.dumps({"format": max(common)}))
        return Greeting(max(common), hello["info"])

    def _check_applied(self, message: Message) -> None:
        _expect(self._socket, message, Kind.APPLIED)


class BlockingGiver(GivingSide):
    """For a process that has no event loop. `timeout` is in seconds."""

    def greet(self, formats: Sequence[int], timeout: float) -> Greeting:
        return self._welcome(self._socket.exchange(timeout), formats)

    def copy(self, state: bytes, fds: Sequence[int], timeout: float) -> None:
        self._socket.queue(Kind.COPY, state, fds)
        self._check_applied(self._socket.exchange(timeout))


class Taker:
    """The new process's side. It owns the descriptors of `end`; `timeout` bounds each wait, in seconds."""

    def __init__(self, end: End, timeout: float) -> None:
        os.set_inheritable(end.token, False)
        self._socket = PacketSocket(end.link, "the old process")
        self._token = end.token
        self._timeout = timeout

    def greet(self, formats: Sequence[int], info: dict[str, Any]) -> int:
        """Name the state formats that this process reads, and learn which one it will get."""
        self._socket.queue(Kind.HELLO, json.dumps({"formats": list(formats), "info": info}).encode())
        return int(json.loads(self._next(Kind.WELCOME).body)["format"])

    def batches(self) -> Iterator[Batch]:
        """Each batch in turn; asking for the next acknowledges the last. The descriptors are the caller's."""
        while True:
            kind, state, fds = self._next(Kind.COPY, Kind.FINAL)
            yield Batch(state, fds, kind == Kind.FINAL)
            if kind == Kind.FINAL:
                return
            self._socket.queue(Kind.APPLIED)

    def commit(self) -> None:
        """Become the owner, whether or not the old process still lives, unless it has aborted."""
        if not _vote(self._token, _COMMIT):
            raise UpgradeError("the upgrade was aborted before this process could commit")
        _report(self._socket, Kind.COMMITTED)

    def fail(self, reason: str) -> None:
        """Tell the old process why this one gives up, if it still listens."""
        _report(self._socket, Kind.FAILED, reason)

    @property
    def closed(self) -> bool:
        return self._socket.fileno() < 0

    def close(self) -> None:
        if not self.closed:
            self._socket.close()
            os.close(self._token)

    def _next(self, *kinds: Kind) -> Message:
        return _expect(self._socket, self._socket.exchange(self._timeout), *kinds)
