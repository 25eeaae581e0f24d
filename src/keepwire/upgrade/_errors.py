class UpgradeError(Exception):
    """An upgrade was refused or failed, and the old process is still in charge."""
