"""Which addresses a tenant's webhook may reach."""

from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address

_NAT64 = IPv6Network("64:ff9b::/96")
_GLOBAL_UNICAST = IPv6Network("2000::/3")
# Some or all releases of Python call these global.
_SPECIAL = (
    IPv4Network("192.0.0.0/24"),  # Protocol assignments.
    IPv4Network("168.63.129.16/32"),  # Azure's agent on the host.
    IPv6Network("2001::/23"),  # Protocol assignments, with Teredo.
    IPv6Network("2002::/16"),  # 6to4, which wraps any IPv4 address.
)


def may_reach(host: str, allowed: Iterable[IPv4Network | IPv6Network]) -> bool:
    """Whether `host` is an IP address on the public internet or in an allowed network."""
    try:
        address = ip_address(host)
    except ValueError:
        return False
    if isinstance(address, IPv6Address) and (address.ipv4_mapped is not None or address in _NAT64):
        address = IPv4Address(address.packed[-4:])
    if any(address in network for network in allowed):
        return True
    if address.version == 6 and address not in _GLOBAL_UNICAST:
        return False
    return address.is_global and not address.is_multicast and not any(address in net for net in _SPECIAL)
