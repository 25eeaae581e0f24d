"""Replace a running server's code without closing its listeners, or even its connections.

Standard library only. See docs/upgrade-library.md.
"""

from keepwire.system.errors import UpgradeError
from keepwire.system.systemd import notify

from ._async import AsyncUpgrader
from ._hooks import Hooks, Outcome, Report, Snapshot
from ._sync import Upgrader

__all__ = ["AsyncUpgrader", "Hooks", "Outcome", "Report", "Snapshot", "UpgradeError", "Upgrader", "notify"]
