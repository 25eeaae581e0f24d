"""A server whose disk a test can fill."""

import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.node.namespaces import unshare
from tests.support.server import Server


class OnASmallDisk(Server):
    """Its data folder is a file system of 8 MB, which outlasts restarts and is reached through /proc."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.data_dir.mkdir()
        mount = unshare("--mount", first=f"mount -t tmpfs -o size=8m,mode=700 tmpfs {self.data_dir} && echo")
        self._holder = subprocess.Popen([*mount, "cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline(), "the file system could not be mounted"
        pid = self._holder.pid
        self.wrapper = "nsenter", f"--target={pid}", "--user", "--mount", "--preserve-credentials"
        self.data_dir = Path(f"/proc/{pid}/root{self.data_dir}")

    def close(self):
        super().close()
        self._holder.communicate()

    def run(self, *args):
        """Runs `keepwire ARGS` where it sees the disk as the server does."""
        command = [*self.wrapper, *self.command, *args, "--config", self.config_path]
        return subprocess.run(command, env=self.env, capture_output=True, text=True, timeout=60)

    def fill(self):
        """Call it again to take what has been freed since."""
        with pytest.raises(OSError, match="No space"), (self.data_dir / "ballast").open("ab") as ballast:
            ballast.write(bytes(9_000_000))

    @contextmanager
    def full(self):
        self.fill()
        yield
        (self.data_dir / "ballast").unlink()
