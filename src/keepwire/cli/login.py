"""keepwire login"""

import sys
from typing import TYPE_CHECKING

from keepwire.cli.common import ConfigOption, DataDirOption
from keepwire.cli.records import actor, opened

if TYPE_CHECKING:
    from keepwire.settings.server import Settings


def login(config: ConfigOption = None, data_dir: DataDirOption = None) -> None:
    """Print a link that signs the operator in to the console. It works once, within an hour."""
    from keepwire.tools.console.credentials import LINK_SECONDS, Credentials, link_url

    with opened(config, data_dir) as registry:
        link, secret = Credentials(registry).issue("link", "keepwire login", None, LINK_SECONDS)
        registry.record_action("link.create", link.id, actor=actor())
        print(link_url(_console_address(registry.settings), secret))


def _console_address(settings: "Settings") -> str:
    from keepwire.system.control import ask

    try:
        status = ask(settings.data_dir / "run" / "control.sock", {"command": "status"}, timeout=2)
        return str(status["addresses"]["console"][0])
    except (OSError, LookupError):
        print(f"keepwire: no server is running on {settings.data_dir}", file=sys.stderr)
        return f"{settings.console_host}:{settings.console_port}"
