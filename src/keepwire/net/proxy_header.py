"""The PROXY protocol, versions 1 and 2, by which a trusted proxy names its client before anything else."""

import sys
from collections.abc import Callable
from ipaddress import IPv6Address, ip_address
from operator import attrgetter

from keepwire.logs import log
from keepwire.net.stream import Handler, Stream

_TEXT, _BINARY = b"PROXY ", b"\r\n\r\n\0\r\nQUIT\n"
_MAX_TEXT, _MAX_BINARY = 107, 4096
_ADDRESS_SIZES = {0x11: 4, 0x21: 16}  # TCP over IPv4 and over IPv6.


def parse(buffer: bytes) -> tuple[str | None, int] | None:
    """The client's address, if one is given, and where the header ends. None if it is incomplete.

    Input without a header has one of length 0: a back end may connect from the proxy's own address.
    """
    if buffer.startswith(_TEXT):
        if (end := buffer.find(b"\r\n", 0, _MAX_TEXT)) < 0:
            if len(buffer) >= _MAX_TEXT:
                raise ValueError("its line does not end")
            return None
        words = buffer[:end].decode("latin-1").split(" ")
        if words[1] == "UNKNOWN":
            return None, end + 2
        if len(words) != 6 or words[1] not in ("TCP4", "TCP6"):
            raise ValueError("expected PROXY, TCP4 or TCP6, two addresses and two ports")
        return _normal(words[2].partition("%")[0]), end + 2
    if buffer.startswith(_BINARY) and len(buffer) >= 16:
        command, family, end = buffer[12], buffer[13], 16 + int.from_bytes(buffer[14:16])
        size = _ADDRESS_SIZES.get(family, 0) if command == 0x21 else 0
        if command not in (0x20, 0x21) or not 16 + (size and 2 * size + 4) <= end <= _MAX_BINARY:
            raise ValueError("its version, command or length is not valid")
        return None if len(buffer) < end else (_normal(buffer[16 : 16 + size]) if size else None, end)
    return None if _TEXT.startswith(buffer) or _BINARY.startswith(buffer[:12]) else (None, 0)


def _normal(given: str | bytes) -> str:
    address = ip_address(given)
    return str((address.ipv4_mapped if isinstance(address, IPv6Address) else None) or address)


class ProxyHeader(Handler):
    """Reads it, and then lets `accept` give the stream its real handler."""

    __slots__ = ("_accept", "inbox")
    activity = attrgetter("handler.inbox", "due")

    def __init__(self, stream: Stream, accept: Callable[[Stream], None], inbox: bytes = b"") -> None:
        super().__init__(stream)
        self._accept, self.inbox = accept, inbox

    def on_data(self, data: bytes) -> None:
        stream = self.stream
        self.inbox += data
        try:
            if (found := parse(self.inbox)) is None:
                return
        except ValueError as error:
            log.occasionally("a PROXY header is not valid", address=stream.address, cause=str(error))
            self.on_loss("bad_proxy_headers")
            stream.abort()
            return
        address, end = found
        if address:
            stream.address = sys.intern(address)
            stream.owner = stream.share = stream.table.scheduler.share_of_address(address)
        self._accept(stream)
        if rest := self.inbox[end:]:
            stream.handler.on_data(rest)
