"""keepwire login"""

import sys
from typing import TYPE_CHECKING

from keepwire.cli.common import ConfigOption, DataDirOption, listening_address
from keepwire.cli.records import actor, opened

if TYPE_CHECKING:
    from keepwire.settings.server import Settings


def login(config: ConfigOption = None, data_dir: DataDirOption = None) -> None:
    """Print a link that signs the operator in to the console. It works once, within an hour."""
    from keepwire.tools.console.credentials import LINK_SECONDS, Credentials, console_link

    with opened(config, data_dir) as registry:
        link, secret = Credentials(registry).issue("link", "keepwire login", None, LINK_SECONDS)
        registry.record_action("link.create", link.id, actor=actor())
        print(console_link(registry.settings, console_address(registry.settings), secret))


def console_address(settings: "Settings") -> str:
    if address := listening_address(settings.data_dir, "console"):
        return address
    if not settings.console_url:
        print(f"keepwire: no server is running on {settings.data_dir}", file=sys.stderr)
    return f"{settings.console_host}:{settings.console_port}"
