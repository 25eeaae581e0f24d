"""A client's address, believed only as far back as the proxies that we trust."""

from collections.abc import Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address

from keepwire.net.http import Request
from keepwire.settings.addresses import parse_proxy

_MAX_HOPS = 16


class Proxies:
    def __init__(self, trusted: Sequence[str]) -> None:
        self._networks = [parse_proxy(network) for network in trusted]

    def trusts(self, peer: str) -> bool:
        """A Unix socket's peer is trusted: only those whom the file's permissions allow can connect."""
        return peer == "unix" or self._is_trusted(_parse(peer))

    def client_address(self, request: Request) -> str:
        head, peer = request.head, request.peer
        forwarded = head.headers.get(b"x-forwarded-for") or head.headers.get(b"x-real-ip")
        if not forwarded or not self.trusts(peer):
            return peer
        for hop in reversed(forwarded.decode("latin-1").split(",")[-_MAX_HOPS:]):
            if (address := _parse(hop)) is None:
                break
            peer = str(address)
            if not self._is_trusted(address):
                break
        return peer

    def _is_trusted(self, address: IPv4Address | IPv6Address | None) -> bool:
        return address is not None and any(address in network for network in self._networks)


def _parse(text: str) -> IPv4Address | IPv6Address | None:
    """Some proxies add the port."""
    text = text.strip().partition("%")[0]
    if text.startswith("["):
        text = text[1:].partition("]")[0]
    elif text.count(":") == 1:
        text = text.partition(":")[0]
    try:
        address = ip_address(text)
    except ValueError:
        return None
    return (address.ipv4_mapped if isinstance(address, IPv6Address) else None) or address
