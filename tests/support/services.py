"""Programs that tests need from the machine. As a pytest plugin, it also forbids skips when CI=true."""

import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
IN_CI = os.environ.get("CI") == "true"


def require(program):
    """The program's path. Without it the test skips, which with CI=true is a failure."""
    postgresql = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    folders = [ROOT / ".venv/bin", os.environ["PATH"], "/usr/sbin", "/sbin", *postgresql]
    path = shutil.which(program, path=os.pathsep.join(map(str, folders)))
    if path is None:
        unavailable(f"{program} is not installed; `make test` installs scripts/debian-packages.txt")
    return path


def from_conda_forge(package, *, path_will_do=True):
    """The program of the same name: on PATH, or else installed in .tools/ on first use."""
    on_path = path_will_do and shutil.which(package)
    own = ROOT / ".tools" / package / "bin" / package
    if not (on_path or own.exists()):
        if not shutil.which("micromamba"):
            unavailable(f"{package} is not installed, nor micromamba, which could install it")
        create = ["micromamba", "create", "--quiet", "--yes", "--channel", "conda-forge"]
        subprocess.run([*create, "--prefix", own.parents[1], package], check=True)
    return on_path or str(own)


def unavailable(reason):
    if IN_CI:
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def free_port():
    """For programs that cannot listen on port 0 and say which port they got."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
        # Closing first leaves the port in TIME_WAIT: for a minute the kernel gives it to no one who asks for
        # any port, yet a server that sets SO_REUSEADDR can take it.
        with socket.create_connection(("127.0.0.1", port)):
            probe.accept()[0].close()
    return port


def wait_for_port(port, process, timeout=60):
    deadline = time.monotonic() + timeout
    while True:
        assert process.poll() is None, f"{process.args[0]} exited with {process.returncode}"
        try:
            return socket.create_connection(("127.0.0.1", port)).close()
        except ConnectionRefusedError:
            assert time.monotonic() < deadline, f"{process.args[0]} never listened on {port}"
            time.sleep(0.02)


def _fail_if_skipped(report):
    if IN_CI and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"Nothing may skip when CI=true. {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))
