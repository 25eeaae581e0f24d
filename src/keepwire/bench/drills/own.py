"""The server that a drill starts when it is given none: on loopback, in a folder that is deleted after."""

import asyncio
import json
import os
import secrets
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import psutil  # type: ignore[import-untyped]

from keepwire.bench.drills.scene import CannotRun, Drill, Scene
from keepwire.bench.target import Target
from keepwire.limits.rate import Rate
from keepwire.upgrade._control import ask

T = TypeVar("T")
SETTINGS: dict[str, Any] = {"port": 0, "console_port": 0}
_KEEPWIRE = (sys.executable, "-m", "keepwire")
_START_SECONDS = 120


@asynccontextmanager
async def own_scene(drill: Drill, given: Mapping[str, Any]) -> AsyncIterator[Scene]:
    app = {"id": "drill", "key": "drill", "secret": secrets.token_hex(), **drill.app}
    with TemporaryDirectory(prefix="keepwire-drill-") as name:
        folder = Path(name)
        async with _keepwire(folder, {"apps": [app]}) as status:
            target = Target.parse(status["addresses"]["public"][0], app["id"], app["key"], app["secret"])
            upgrade = shlex.join([*_KEEPWIRE, "upgrade", "--data-dir", str(folder / "data")])
            rate = Rate.parse(app["publish_rate"]) if "publish_rate" in app else None
            yield Scene(target, **{"pid": status["pid"], "command": upgrade, "rate": rate, **given})


@asynccontextmanager
async def _keepwire(folder: Path, settings: Mapping[str, Any]) -> AsyncIterator[dict[str, Any]]:
    config = folder / "keepwire.toml"
    values = {**SETTINGS, "data_dir": "data", **settings}
    config.write_text("".join(f"{name} = {_toml(value)}\n" for name, value in values.items()))

    def ready() -> dict[str, Any] | None:
        status = ask(folder / "data/run/control.sock", {"command": "status"}, 10)
        return status if status.get("ready") else None

    log = folder / "keepwire.log"
    with _running([*_KEEPWIRE, "serve", "--config", str(config)], log) as process:
        yield await _started(process, log, ready)


@contextmanager
def _running(command: Sequence[str], log: Path) -> Iterator["subprocess.Popen[bytes]"]:
    # The user's variables could lead it to their own Redis, database or data folder.
    env = {name: value for name, value in os.environ.items() if not name.startswith("KEEPWIRE_")}
    env.pop("NOTIFY_SOCKET", None)
    with log.open("ab") as output:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=env, start_new_session=True
        )
    try:
        yield process
    finally:
        family = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        for member in family:
            with suppress(psutil.Error):
                member.kill()
        process.wait()


async def _started(process: "subprocess.Popen[bytes]", log: Path, ready: Callable[[], T | None]) -> T:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):
            if found := ready():
                return found
        await asyncio.sleep(0.05)
    raise CannotRun(f"{log.stem} did not start:\n{log.read_text(errors='replace')[-2000:]}")


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name} = {_toml(each)}" for name, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value)
