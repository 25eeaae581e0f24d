"""Starts each server on loopback and on the server's core."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.rig import ON_SERVER_CORE, PinnedServer
from tests.support.server import APP
from tests.support.services import free_port, wait_for_port
from tests.support.tls import certificate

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


class Running(NamedTuple):
    pid: int
    port: int
    scrape: Callable[[], object] = lambda: None  # Does what Prometheus would.


def find(flag, program):
    """Its whole path, since servers run in folders of their own."""
    return Path(shutil.which(program) or sys.exit(f"{flag}: {program} is not a program")).absolute()


def release(program, tls=False, **config):
    """The keepwire that `program` starts, or this checkout's if that is empty. It is not yet started."""
    server = PinnedServer(tls, **config)
    if program:
        server.command = [program]
        server.env.pop("PYTHONPATH", None)  # It could name this checkout's code.
    return server


@contextmanager
def keepwire(program, tls, apps):
    with release(program, tls, apps=apps) as server:
        port = int(server.tls_address.rpartition(":")[2]) if tls else server.port
        yield Running(server.process.pid, port, partial(server.console_get, "/metrics"))


def aiohttp(python, tls, _apps):
    return _program([python, HERE / "aiohttp_server.py"], {"APP_SECRET": APP.secret}, tls)


def bun(program, tls, _apps):
    return _program([program, HERE / "bun_server.js"], {"APP_SECRET": APP.secret, "DO_NOT_TRACK": "1"}, tls)


def sockudo(program, tls, _apps):
    return _program([program], SOCKUDO, tls)


@contextmanager
def _program(command, variables, tls):
    port = free_port()
    env = {"PATH": os.environ["PATH"], "PORT": str(port)} | variables
    with tempfile.TemporaryDirectory() as folder:
        if tls:  # The names are Sockudo's, and the baselines read them too.
            files = certificate(folder)
            env |= {
                "SSL_ENABLED": "true",
                "SSL_CERT_PATH": files["tls_cert"][0],
                "SSL_KEY_PATH": files["tls_key"][0],
            }
        with subprocess.Popen([*ON_SERVER_CORE, *command], env=env, cwd=folder, stdout=sys.stderr) as process:
            try:
                wait_for_port(port, process)
                yield Running(process.pid, port)
            finally:
                process.kill()
