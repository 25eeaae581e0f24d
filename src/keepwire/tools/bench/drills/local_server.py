"""The server that a drill starts when it is given none: on loopback, in a folder that is deleted after."""

import asyncio
import json
import os
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import psutil  # type: ignore[import-untyped]
from aiohttp import web

from keepwire.limits.rate import Rate
from keepwire.system.control import ask
from keepwire.tools.bench.drills.base import CannotRun, Drill, Setup
from keepwire.tools.bench.drills.certificate import self_signed
from keepwire.tools.bench.target import Target

T = TypeVar("T")
SETTINGS: dict[str, Any] = {"port": 0, "console_port": 0}
_KEEPWIRE = (sys.executable, "-m", "keepwire")
_START_SECONDS = 120
_CERTIFICATE = "certificate.pem"


@asynccontextmanager
async def start_for(drill: Drill, given: Mapping[str, Any], tls: bool) -> AsyncIterator[Setup]:
    if tls and drill.subject != "realtime":
        raise CannotRun("an intake of its own has no TLS; leave out --tls, or give --host")
    app = {"id": "drill", "key": "drill", "secret": secrets.token_hex(), **drill.app}
    with TemporaryDirectory(prefix="keepwire-drill-") as name:
        start = partial(_realtime, tls=tls) if drill.subject == "realtime" else _telemetry
        async with start(drill, Path(name), app, given) as setup:
            yield setup


@asynccontextmanager
async def _realtime(
    drill: Drill, folder: Path, app: dict[str, Any], given: Mapping[str, Any], tls: bool
) -> AsyncIterator[Setup]:
    own: dict[str, Any] = {"command": shlex.join([*_KEEPWIRE, "upgrade", "--data-dir", str(folder / "data")])}
    if "rate" in drill.needs:
        own["rate"] = given.get("rate", Rate(100, 1))
        app["publish_rate"] = str(own["rate"])
    admin_token = secrets.token_hex()
    async with running_keepwire(folder, {"apps": [app], "admin_token": admin_token}, tls) as status:
        if "rate" not in drill.needs:  # Given a token, the limiter drill would test the intake instead.
            own |= {"stats_url": f"http://{status['addresses']['console'][0]}/stats", "token": admin_token}
        yield Setup(public_target(folder, status, app), pid=status["pid"], **{**own, **given})


@asynccontextmanager
async def _telemetry(
    drill: Drill, folder: Path, app: dict[str, Any], given: Mapping[str, Any]
) -> AsyncIterator[Setup]:
    token, spare_token, read_token, refused_token = (secrets.token_hex() for _ in range(4))
    app |= {"intake_tokens": [token, spare_token], "read_tokens": [read_token]}
    expired = {"id": "expired", "key": "expired", "secret": secrets.token_hex(), "account": "expired"}
    async with _victoria_metrics(folder) as (backend, port), _sink() as sink:
        sink_url = f"http://127.0.0.1:{sink.addresses[0][1]}"
        urls = {"metrics_url": f"http://127.0.0.1:{port}", "logs_url": sink_url, "traces_url": sink_url}
        settings = {
            "apps": [app, expired | {"intake_tokens": [refused_token]}],
            "accounts": [{"name": "expired", "expires": "2020-01-01"}],
            "intake": {"port": 0, **urls},
        }

        async def stop_backends() -> str:
            await sink.cleanup()
            backend.kill()
            backend.wait()
            return spare_token

        async with running_keepwire(folder, settings) as status:
            yield Setup(
                _target_of(status, "intake", app),
                pid=backend.pid if drill.subject == "backend" else status["pid"],
                token=token,
                read_token=read_token,
                refused_token=refused_token,
                realtime=public_target(folder, status, app),
                stop_backends=stop_backends,
                **given,
            )


def public_target(folder: Path, status: dict[str, Any], app: dict[str, Any]) -> Target:
    if status["addresses"]["public"]:
        return _target_of(status, "public", app)
    return replace(_target_of(status, "tls", app), tls=True, ca_file=folder / _CERTIFICATE)


def _target_of(status: dict[str, Any], listener: str, app: dict[str, Any]) -> Target:
    return Target.parse(status["addresses"][listener][0], app["id"], app["key"], app["secret"])


@asynccontextmanager
async def _victoria_metrics(folder: Path) -> AsyncIterator[tuple["subprocess.Popen[bytes]", int]]:
    program = shutil.which("victoria-metrics") or shutil.which("victoria-metrics-prod")
    if not program:
        raise CannotRun("a server of its own needs victoria-metrics on PATH; install it, or give --host")
    flags = [
        "-httpListenAddr=127.0.0.1:0",
        f"-storageDataPath={folder}/metrics",
        "-memory.allowedBytes=512MB",
    ]
    log = folder / "victoria-metrics.log"
    with _running([program, *flags], log) as process:

        def port() -> int | None:
            sockets = psutil.Process(process.pid).net_connections("tcp")
            return next((each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN), None)

        yield process, await _started(process, log, port)


@asynccontextmanager
async def _sink() -> AsyncIterator[web.ServerRunner]:
    """Stands in for the stores of logs and traces, and keeps nothing."""

    async def take(request: web.BaseRequest) -> web.Response:
        await request.release()
        return web.Response()

    runner = web.ServerRunner(web.Server(take), shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield runner
    finally:
        if runner.sites:
            await runner.cleanup()


@asynccontextmanager
async def running_keepwire(
    folder: Path, settings: Mapping[str, Any], tls: bool = False
) -> AsyncIterator[dict[str, Any]]:
    config = folder / "keepwire.toml"
    values = {**SETTINGS, "data_dir": "data", **settings}
    if tls:
        (folder / _CERTIFICATE).write_bytes(self_signed())
        values |= {"port": "off", "tls_port": 0, "tls_cert": [_CERTIFICATE]}
    config.write_text("".join(f"{name} = {_toml(value)}\n" for name, value in values.items()))

    def ready() -> dict[str, Any] | None:
        status = ask(folder / "data/run/control.sock", {"command": "status"}, 10)
        return status if status.get("ready") else None

    log = folder / "keepwire.log"
    with _running([*_KEEPWIRE, "serve", "--config", str(config)], log) as process:
        yield await _started(process, log, ready)


@contextmanager
def _running(command: Sequence[str], log: Path) -> Iterator["subprocess.Popen[bytes]"]:
    # The user's variables could point the server at their real Redis, database or data folder.
    env = {name: value for name, value in os.environ.items() if not name.startswith("KEEPWIRE_")}
    env.pop("NOTIFY_SOCKET", None)
    with log.open("ab") as output:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=env, start_new_session=True
        )
    try:
        yield process
    finally:
        tree = []
        if process.returncode is None:  # Once it has been reaped, its pid may be reused.
            with suppress(psutil.Error, ProcessLookupError):
                tree = psutil.Process(process.pid).children(recursive=True)
                os.killpg(process.pid, signal.SIGKILL)
        for member in tree:
            with suppress(psutil.Error):
                member.kill()
        process.wait()


async def _started(process: "subprocess.Popen[bytes]", log: Path, ready: Callable[[], T | None]) -> T:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError, psutil.Error):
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
