"""Addresses as settings spell them."""

import hashlib
import re
import socket
from contextlib import suppress
from ipaddress import IPv4Network, IPv6Network, ip_network
from pathlib import Path


def parse_listener(address: str) -> tuple[str, int] | str:
    """A host and port, or the path of a Unix socket."""
    if address.startswith("unix:") and len(address) > len("unix:"):
        return address.removeprefix("unix:")
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([^:\[\]\s]+)):([0-9]{1,5})", address)
    if not match or int(match[3]) > 65535:
        raise ValueError('expected addresses such as "0.0.0.0:6001", "[::1]:6001" or "unix:/run/kw.sock"')
    return match[1] or match[2], int(match[3])


def parse_proxy(network: str) -> IPv4Network | IPv6Network:
    try:
        return ip_network(network, strict=False)
    except ValueError:
        raise ValueError('expected addresses or ranges such as "127.0.0.1" or "10.0.0.0/8"') from None


def machine_name(data_dir: Path) -> str:
    """The same for all processes of one server, until the machine restarts."""
    identity = str(data_dir)
    with suppress(OSError):
        identity += Path("/proc/sys/kernel/random/boot_id").read_text()
    return f"{socket.gethostname()}-{hashlib.sha256(identity.encode()).hexdigest()[:6]}"
