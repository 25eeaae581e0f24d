"""Wrappers that give a server its own mounts or process ids."""

import subprocess

from tests.support.services import require, unavailable


def unshare(*flags, first="true"):
    """A `wrapper` for Server. `first` is a shell command to run inside the namespaces."""
    command = [require("unshare"), "--map-root-user", *flags]
    probe = subprocess.run([*command, "true"], capture_output=True, text=True)
    if probe.returncode:
        unavailable(f"this machine allows no namespaces: {probe.stderr.strip()}")
    return [*command, "sh", "-c", f'{first} && exec "$@"', "sh"]
