"""Replace a running server's code without closing its listeners, or even its connections.

Standard library only. See docs/upgrade-library.md.
"""

from ._async import AsyncUpgrader
from ._errors import UpgradeError
from ._hooks import Hooks, Outcome, Report, Snapshot
from ._sync import Upgrader
from ._systemd import notify

__all__ = ["AsyncUpgrader", "Hooks", "Outcome", "Report", "Snapshot", "UpgradeError", "Upgrader", "notify"]
