"""Starts each server on loopback and on the server's core. Each yields its process id and port."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from benchmarks.rig import ON_SERVER_CORE, PinnedServer
from tests.support.server import APP
from tests.support.services import free_port, wait_for_port

HERE = Path(__file__).parent
SOCKUDO = {
    "HOST": "127.0.0.1",
    "ADAPTER_DRIVER": "local",
    "APP_MANAGER_DRIVER": "memory",
    "CACHE_DRIVER": "memory",
    "QUEUE_DRIVER": "memory",
    "RATE_LIMITER_ENABLED": "false",
    "METRICS_ENABLED": "false",
    "METRICS_HOST": "127.0.0.1",
    "RUST_LOG": "off",  # Even at "error" it logs every connection that is reset.
    "SOCKUDO_DEFAULT_APP_ID": APP.id,
    "SOCKUDO_DEFAULT_APP_KEY": APP.key,
    "SOCKUDO_DEFAULT_APP_SECRET": APP.secret,
    "SOCKUDO_DEFAULT_APP_MAX_CONNECTIONS": "1000000",
    "SOCKUDO_DEFAULT_APP_MAX_BACKEND_EVENTS_PER_SECOND": "100000000",
}


@contextmanager
def keepwire():
    with PinnedServer() as server:
        yield server.process.pid, server.port


def aiohttp():
    return _program([sys.executable, HERE / "aiohttp_server.py"], {"APP_SECRET": APP.secret})


def bun(binary):
    return _program([binary, HERE / "bun_server.js"], {"APP_SECRET": APP.secret, "DO_NOT_TRACK": "1"})


def sockudo(binary):
    return _program([binary], SOCKUDO)


@contextmanager
def _program(command, variables):
    port = free_port()
    env = {"PATH": os.environ["PATH"], "PORT": str(port)} | variables
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen([*ON_SERVER_CORE, *command], env=env, cwd=folder, stdout=sys.stderr) as process,
    ):
        try:
            wait_for_port(port, process)
            yield process.pid, port
        finally:
            process.kill()
