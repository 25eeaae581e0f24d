"""Containers without an engine, made by bubblewrap."""

import compileall
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil

from tests.support.services import require, unavailable

KEEPWIRE = "/opt/keepwire/current/bin/keepwire"
ENVIRONMENT = {"PYTHONPATH": "/opt/package:/opt/dependencies", "LD_LIBRARY_PATH": "/opt/python/lib"}
_SCRIPT = "#!/opt/python/bin/python{}.{}\nfrom keepwire.cli import main\nmain()\n".format(*sys.version_info)


def container(hostname, package, scratch):
    """The start of a command that runs as PID 1 in an empty root. Given ENVIRONMENT, it can run KEEPWIRE.

    `package` is the folder that has keepwire's code.
    """
    compileall.compile_dir(package, quiet=1)  # Inside, it is read-only.
    script = Path(scratch, "keepwire")
    script.write_text(_SCRIPT)
    script.chmod(0o755)
    mounts = {path: path for path in ("/usr", "/bin", "/sbin", "/lib", "/lib64")}
    mounts |= {"/opt/python": sys.base_prefix, "/opt/dependencies": sysconfig.get_path("purelib")}
    mounts |= {"/opt/package": package, KEEPWIRE: script}
    command = [require("bwrap"), "--unshare-pid", "--as-pid-1", "--die-with-parent", "--unshare-ipc"]
    command += ["--unshare-uts", "--hostname", hostname, "--proc", "/proc", "--dev", "/dev", "--chdir", "/"]
    command += ["--perms", "1777", "--tmpfs", "/tmp", "--dir", Path(KEEPWIRE).parent]
    command += [word for target, source in mounts.items() for word in ("--ro-bind-try", source, target)]
    if (probe := subprocess.run([*command, "true"], capture_output=True, text=True)).returncode:
        unavailable(f"this machine allows no containers: {probe.stderr.strip()}")
    return command


def first_process(bubblewrap):
    """A container's PID 1, as this machine knows it."""
    (process,) = psutil.Process(bubblewrap.pid).children()
    return process
