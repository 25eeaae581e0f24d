"""A real systemd in a container with a network of its own, which knows no units but those in deploy/."""

import ctypes
import os
import subprocess
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.holder.containers import ENVIRONMENT, container, first_process
from tests.support.server import Server
from tests.support.services import ROOT, require, unavailable
from tests.support.waiting import PATIENCE, wait_until

USER = 64001
_TARGETS = "default", "sysinit", "basic", "shutdown"
_FILES = {
    "passwd": f"root:x:0:0::/:/bin/sh\nkeepwire:x:{USER}:{USER}::/:/bin/false\n",
    "group": f"root:x:0:\nkeepwire:x:{USER}:\n",
    "os-release": "ID=test\n",
    **{f"systemd/system/{name}.target": "[Unit]\nDefaultDependencies=no\n" for name in _TARGETS},
    "systemd/system/service.d/test.conf": "[Service]\nStandardOutput=append:/log\n"
    + "".join(f"Environment={name}={value}\n" for name, value in ENVIRONMENT.items()),
}
_CAPABILITIES = (
    "CHOWN DAC_OVERRIDE FOWNER KILL NET_ADMIN NET_BIND_SERVICE SETGID SETPCAP SETUID SYS_ADMIN SYS_CHROOT"
)


class Booted(Server):
    """The server that deploy/keepwire.service runs. Its `process` is the container."""

    def __init__(self):
        super().__init__({"data_dir": None, "port": 6001})
        self.address, self._stack = "127.0.0.1:6001", ExitStack()

    def start(self):
        etc, cgroup = self.folder / "etc", self._stack.enter_context(_cgroup())
        units = {f"systemd/system/{each.name}": each.read_text() for each in ROOT.glob("deploy/keepwire*")}
        for name, text in (_FILES | units).items():
            (etc / name).parent.mkdir(parents=True, exist_ok=True)
            (etc / name).write_text(text)
        self.data_dir.mkdir()
        self.log_path.touch()
        command = container("booted", ROOT / "src", self.folder)
        command += ["--unshare-net", "--unshare-cgroup", "--cap-drop", "ALL"]
        command += [word for name in _CAPABILITIES.split() for word in ("--cap-add", f"CAP_{name}")]
        command += ["--bind", etc, "/etc", "--tmpfs", "/run", "--bind", self.log_path, "/log"]
        command += ["--dir", "/etc/keepwire", "--dir", "/var/lib", "--tmpfs", "/var/tmp"]
        command += ["--ro-bind", self.config_path, "/etc/keepwire/keepwire.toml"]
        command += ["--bind", self.data_dir, "/var/lib/keepwire"]
        # Unless /sys is a mount point, systemd mounts the real one, and in it this machine's own cgroups.
        command += ["--tmpfs", "/sys", "--dir", "/sys/fs", "--bind", cgroup, "/sys/fs/cgroup"]
        command += ["--ro-bind", "/proc/sys", "/proc/sys", "--remount-ro", "/", "/lib/systemd/systemd"]
        env = {
            "container": "test",
            "SYSTEMD_UNIT_PATH": "/etc/systemd/system",
            "SYSTEMD_GENERATOR_PATH": "/no",
        }
        enter = ["/bin/sh", "-c", f'echo $$ >{cgroup}/cgroup.procs && exec "$@"', "sh"]
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                [*enter, *command],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        wait_until(self._has_booted)
        pid = first_process(self.process).pid
        assert Path(f"/proc/{pid}/mounts").read_text().count(" /sys/fs/cgroup") == 1
        self._stack.enter_context(_network_of(pid))
        return self

    def close(self):
        with self._stack:
            super().close()

    def systemctl(self, *words, check=True):
        enter = [require("nsenter"), f"--target={first_process(self.process).pid}", "--mount", "--pid"]
        result = subprocess.run(
            [*enter, "systemctl", *words], capture_output=True, text=True, timeout=3 * PATIENCE
        )
        assert not (check and result.returncode), f"{words}:\n{result.stderr}{self.logs}"
        return result

    def show(self, unit, name):
        return self.systemctl("show", "--value", f"--property={name}", unit).stdout.strip()

    def _has_booted(self):
        assert self.process.poll() is None, self.logs
        with suppress(ValueError):  # It has no process yet.
            # Until bubblewrap has executed it, the root may still be this machine's.
            if first_process(self.process).name() == "systemd":
                return self.systemctl("is-active", "default.target", check=False).returncode == 0
        return False


@contextmanager
def _cgroup():
    """An empty one below ours, which is all of the tree that the container sees."""
    mounts = [each.mountpoint for each in psutil.disk_partitions(all=True) if each.fstype == "cgroup2"]
    if os.geteuid() or not mounts or not os.access(mounts[0], os.W_OK):
        unavailable("booting systemd needs root, and cgroups of version 2 that it can write")
    ours = Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
    (folder := Path(mounts[0], ours, f"keepwire-test-{uuid.uuid4().hex}")).mkdir()
    try:
        yield folder
    finally:
        wait_until(lambda: "populated 0" in (folder / "cgroup.events").read_text())
        for each, _, _ in os.walk(folder, topdown=False):
            Path(each).rmdir()


@contextmanager
def _network_of(pid):
    """Sockets that this thread makes meanwhile are in that process's network."""
    with Path("/proc/thread-self/ns/net").open() as ours, Path(f"/proc/{pid}/ns/net").open() as theirs:
        assert ctypes.CDLL(None).setns(theirs.fileno(), 0) == 0
        try:
            yield
        finally:
            assert ctypes.CDLL(None).setns(ours.fileno(), 0) == 0
