class UpgradeError(Exception):
    """An upgrade was refused or failed, and the old process is still in charge."""


class PeerGone(UpgradeError):
    """The other process closed the link without a reason; its exit status may give one."""
