"""Takes the data folder and the ports, once, before the first keeper."""

import fcntl
import json
import os
import socket
import time
from contextlib import suppress
from pathlib import Path

from keepwire.holder.client import Holder
from keepwire.keeper import listeners
from keepwire.keeper.state import Address, KeeperState, LaunchPlan
from keepwire.logs import log
from keepwire.system import files
from keepwire.system.errors import UpgradeError
from keepwire.system.sockets import bind_tcp, bind_unix, tune_for_clients
from keepwire.system.systemd import activated_sockets


def acquire_resources(plan: LaunchPlan) -> KeeperState:
    """Raises OSError."""
    activated = activated_sockets()  # First, before anything else can take their numbers.
    run_dir = Path(plan["settings"]["data_dir"]) / "run"
    run_dir.parent.mkdir(0o700, parents=True, exist_ok=True)
    run_dir.mkdir(0o700, exist_ok=True)
    state = KeeperState(plan, _lock(run_dir), {}, [], started_at=time.time())
    for name, sock in activated:
        state.listeners.setdefault(name if name in plan["listeners"] else "public", []).append(sock.detach())
    _open_listeners(state)
    for fd in (*state.listeners["public"], *state.listeners.get("tls", ())):
        with socket.socket(fileno=os.dup(fd)) as sock:
            tune_for_clients(sock)
    for name in ("control", *(f"worker-{index}" for index in range(plan["settings"]["workers"]))):
        state.socket_files.append(path := str(run_dir.absolute() / f"{name}.sock"))
        state.listeners[name] = [_bind(path, 0o600)]
    return state


def _open_listeners(state: KeeperState) -> None:
    """Those that systemd has not passed: from the holder if it has them, or else afresh."""
    planned = {name: each for name, each in state.plan["listeners"].items() if name not in state.listeners}
    wanted = [(name, address) for name, addresses in planned.items() for address in addresses]
    try:
        borrowed = listeners.borrow(Holder(state.run_dir.parent), wanted)
    except UpgradeError as error:
        log.warning("cannot take the listeners from the holder", cause=str(error))
        borrowed = []
    state.listeners |= {name: [] for name in planned}
    for place in wanted:
        name, address = place
        if found := next((each for each in borrowed if each[0] == place), None):
            borrowed.remove(found)
        state.listeners[name].append(found[1] if found else _bind(address, 0o660))
        if isinstance(address, str):
            state.socket_files.append(str(Path(address).absolute()))


def publish_settings(state: KeeperState) -> None:
    """Save the settings in the data folder, so that other commands need no --config."""
    files.replace(state.run_dir / "settings.json", json.dumps(state.plan["settings"]).encode())


def is_served(data_dir: Path) -> bool:
    try:
        with (data_dir / "run" / "lock").open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def address_of(fd: int) -> str:
    with socket.socket(fileno=os.dup(fd)) as sock:
        name = sock.getsockname()
        if sock.family == socket.AF_UNIX:
            return f"unix:{name}"
        return f"[{name[0]}]:{name[1]}" if sock.family == socket.AF_INET6 else f"{name[0]}:{name[1]}"


def _lock(run_dir: Path) -> int:
    fd = os.open(run_dir / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        pid = os.read(fd, 20).decode(errors="replace").strip()
        message = f"another keepwire (pid {pid}) is using the data folder {run_dir.parent}; see --data-dir"
        raise OSError(0, message) from None
    with suppress(OSError):  # Only for the message above, so a full disk need not stop us.
        os.pwrite(fd, f"{os.getpid():<19}\n".encode(), 0)
    return fd


def _bind(address: Address, mode: int) -> int:
    return (bind_unix(address, mode) if isinstance(address, str) else bind_tcp(*address)).detach()
