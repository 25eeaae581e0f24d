"""Messages of any size, with any number of descriptors, over one SOCK_SEQPACKET socket.

A message is a run of packets: first its descriptors, then its bytes. Every packet but the last is a
PART; the last carries the message's kind. The header is frozen, since any two releases must be able
to greet each other. Nothing here blocks, so the same code serves a loop and a frozen process.
"""

import array
import enum
import errno
import os
import select
import socket
import struct
import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from keepwire.system.errors import PeerGone, UpgradeError

HEADER = struct.Struct("!4sBHI")  # Magic, kind, descriptors in this packet, sequence number.
MAGIC = b"KWU1"
PACKET_BYTES = 64 * 1024
PACKET_FDS = 250  # The kernel takes 253.
PACKETS_PER_FLUSH = 16  # Data packets. Without a bound, a fast reader would block the sender's loop.
TOO_MANY_FDS_RETRY = 0.002


class Kind(enum.IntEnum):
    PART = 0
    HELLO = 1
    WELCOME = 2
    COPY = 3
    APPLIED = 4
    FINAL = 5
    COMMITTED = 6
    FAILED = 7


class Message(NamedTuple):
    kind: int
    body: bytes
    fds: list[int]


class _Packet(NamedTuple):
    kind: Kind
    body: bytes | memoryview
    fds: Sequence[int]


def close_all(fds: Iterable[int]) -> None:
    for fd in fds:
        os.close(fd)


class PacketSocket:
    def __init__(self, fd: int, peer: str) -> None:
        self.peer = peer
        self.too_many_fds = False  # The last send met ETOOMANYREFS. No poll reports when that clears.
        self._socket = socket.socket(fileno=fd)
        self._socket.setblocking(False)
        self._socket.set_inheritable(False)
        self._outgoing: deque[_Packet] = deque()
        self._duplicates: set[int] = set()
        self._parts: list[memoryview] = []
        self._fds: list[int] = []
        self._sent = self._received = 0

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        close_all([*self._fds, *self._duplicates])
        self._fds, self._duplicates = [], set()
        self._socket.close()

    def queue(self, kind: Kind, body: bytes = b"", fds: Sequence[int] = ()) -> None:
        fds, view = list(fds), memoryview(body)
        packets = [_Packet(Kind.PART, b"", fds[i : i + PACKET_FDS]) for i in range(0, len(fds), PACKET_FDS)]
        for start in range(0, max(len(view), 1), PACKET_BYTES):
            end = start + PACKET_BYTES
            packets.append(_Packet(kind if end >= len(view) else Kind.PART, view[start:end], ()))
        self._outgoing.extend(packets)

    def hold_queued_fds(self) -> None:
        """Swap the descriptors not yet sent for duplicates, so that their owner may close them."""
        self._outgoing = deque(p._replace(fds=[self._duplicate(fd) for fd in p.fds]) for p in self._outgoing)

    def _duplicate(self, fd: int) -> int:
        try:
            duplicate = os.dup(fd)
        except OSError as error:
            raise UpgradeError(f"cannot hold descriptors for {self.peer}: {error.strerror}") from error
        self._duplicates.add(duplicate)
        return duplicate

    def flush(self) -> bool:
        """Send what the socket takes now. True if the queue is empty, or the peer has gone."""
        self.too_many_fds = False
        allowance = PACKETS_PER_FLUSH
        while self._outgoing and allowance:
            kind, body, fds = self._outgoing[0]
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
            header = HEADER.pack(MAGIC, kind, len(fds), self._sent)
            try:
                self._socket.sendmsg([header, body], rights, socket.MSG_NOSIGNAL)
            except BlockingIOError:
                return False
            except ConnectionError:
                self._outgoing.clear()  # The next receive() finds the peer's reason, or its absence.
                break
            except OSError as error:
                # Descriptors in flight count against the sender's limit, across all of a user's processes.
                if error.errno != errno.ETOOMANYREFS:
                    raise UpgradeError(f"cannot send to {self.peer}: {error.strerror}") from error
                self.too_many_fds = True
                return False
            self._outgoing.popleft()
            self._sent += 1
            allowance -= not fds
            close_all(self._duplicates.intersection(fds))
            self._duplicates.difference_update(fds)
        return not self._outgoing

    def receive(self) -> Message | None:
        """The next message if all of it has arrived. The peer's failure or exit is an UpgradeError."""
        while (kind := self._receive_packet()) == Kind.PART:
            pass
        if kind is None:
            return None
        body, self._parts = b"".join(self._parts), []
        if kind == Kind.FAILED:
            raise UpgradeError(body.decode(errors="replace"))
        fds, self._fds = self._fds, []
        return Message(kind, body, fds)

    def _receive_packet(self) -> int | None:
        fds = array.array("i")
        try:
            # Not socket.recv_fds(), which ignores its flags.
            packet, ancillary, flags, _ = self._socket.recvmsg(
                HEADER.size + PACKET_BYTES,
                socket.CMSG_SPACE(PACKET_FDS * fds.itemsize),
                socket.MSG_CMSG_CLOEXEC,
            )
        except BlockingIOError:
            return None
        except ConnectionResetError:
            return self._receive_packet()  # Reported once, before the peer's remaining packets.
        for _, _, data in ancillary:
            fds.frombytes(data)
        self._fds.extend(fds)
        if not packet:
            raise PeerGone(f"{self.peer} went away during the handover")
        if len(packet) < HEADER.size or not packet.startswith(MAGIC) or flags & socket.MSG_TRUNC:
            raise UpgradeError(f"{self.peer} does not speak this handover protocol")
        _, kind, count, sequence = HEADER.unpack_from(packet)
        if flags & socket.MSG_CTRUNC or len(fds) != count:
            raise UpgradeError(
                f"only {len(fds)} of {count} descriptors arrived: raise the open file limit (ulimit -n)"
            )
        if sequence != self._received:
            raise UpgradeError(f"{self.peer} sent packet {sequence} when {self._received} was due")
        self._received += 1
        self._parts.append(memoryview(packet)[HEADER.size :])
        return int(kind)

    def exchange(self, timeout: float) -> Message:
        """Send the queue and wait for the next message, blocking for at most `timeout` seconds."""
        deadline = time.monotonic() + timeout
        poller = select.poll()
        while True:
            flushed = self.flush()
            if message := self.receive():
                return message
            remaining = deadline - time.monotonic()
            if remaining <= 0:
                raise UpgradeError(f"{self.peer} did not answer within {timeout:g} s")
            poller.register(self, select.POLLIN | (0 if flushed or self.too_many_fds else select.POLLOUT))
            poller.poll(1000 * min(remaining, TOO_MANY_FDS_RETRY if self.too_many_fds else 3600))
