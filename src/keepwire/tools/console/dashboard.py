"""The dashboard's process: the pages and the admin API, on connections that the console passes to it."""

import asyncio
import ctypes
import gc
import os
import socket
import threading
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from typing import Any

import msgspec
import uvicorn
import uvloop
from fastapi.concurrency import run_in_threadpool

from keepwire.child import Child
from keepwire.logs import log
from keepwire.tools.console.app import create_app
from keepwire.tools.console.connections import Connection, Connections
from keepwire.tools.console.monitor import KEY_EVICTIONS
from keepwire.tools.console.port import LAST_REQUESTS_SECONDS, MONITORING, NICENESS, PATIENCE
from keepwire.tools.console.services import Services
from keepwire.tools.console.workers import answered

_THREADS = 32  # Well over what strangers and any one tenant may occupy, however few cores there are.
# Libraries import these at first use, and by then a deploy may have deleted this release's folder.
_IMPORTED_EARLY = ("argon2", "pydantic.dataclasses")
_M_MMAP_THRESHOLD = -3


class _Relayed(Connection):
    """From the console, which has said where from."""

    def __init__(self, pool: Connections, order: dict[str, Any], scheme: Any, **arguments: Any) -> None:
        super().__init__(pool, **arguments)
        self._origin = tuple(order["client"]), tuple(order["server"]), scheme

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.client, self.server, self.scheme = self._origin

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        if self.cycle and self.url.partition(b"?")[0] in MONITORING:
            # The next poll then comes to the console, and does not keep this process running.
            self.cycle.keep_alive = False


class _Server(uvicorn.Server):
    def __init__(self, services: Services, child: Child) -> None:
        super().__init__(configure(services))
        self._child, self._pool = child, Connections(services.refusals)
        self._scheme = "https" if services.settings.console_tls else "http"
        self._opening: set[asyncio.Task[object]] = set()

    def on_order(self, order: dict[str, Any], fds: list[int]) -> None:
        if order["kind"] == "stop":
            self._child.stop()
        elif order["kind"] == "connection" and fds:
            arguments = {"config": self.config, "server_state": self.server_state, "app_state": {}}
            protocol = partial(_Relayed, self._pool, order, self._scheme, **arguments)
            sock = socket.socket(fileno=fds[0])
            task = asyncio.create_task(asyncio.get_running_loop().connect_accepted_socket(protocol, sock))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # keepwire.child handles signals, not uvicorn.

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn would at once close connections whose request is still on its way."""
        self.server_state.default_headers.append((b"connection", b"close"))
        if self.server_state.connections or self._opening:
            await asyncio.sleep(LAST_REQUESTS_SECONDS)
        await super().shutdown(sockets)


class _Counts(Counter[str]):
    """Each change is told to the console before its request is answered, so no later scrape misses it."""

    def __init__(self, child: Child) -> None:
        self._child = child

    def __setitem__(self, name: str, count: int) -> None:
        super().__setitem__(name, count)
        self._child.tell("counts", counts=self)


class _Questions:
    """To the console's `Monitor`. If that hangs, the keeper ends it, and this process with it."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(True)
        self._sock, self._answers, self._turn = sock, sock.makefile("rb"), threading.Lock()

    def ask(self, question: str) -> Any:
        with self._turn:
            self._sock.sendall(f"{question}\n".encode())
            line = self._answers.readline()
        return answered(msgspec.json.decode(line))["answer"]


def configure(services: Services) -> uvicorn.Config:
    return uvicorn.Config(
        create_app(services),
        http=partial(Connection, Connections(services.refusals)),  # type: ignore[arg-type]
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",  # It warns of each malformed request, so anyone could fill the log.
        access_log=False,
        server_header=False,
        forwarded_allow_ips=list(services.settings.trusted_proxies),
        timeout_keep_alive=int(PATIENCE),
        timeout_graceful_shutdown=2,
    )


def main() -> None:
    child = Child.from_keeper()
    with suppress(AttributeError):  # Left to adjust this itself, glibc keeps Argon2's 19 MB for ever.
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1024 * 1024)
    services = Services(child.settings, _Questions(child.listeners["dashboard"][0]).ask, _Counts(child))
    server = _Server(services, child)
    server.config.load()
    for module in _IMPORTED_EARLY:
        import_module(module)
    if child.settings.certificates:
        import_module("keepwire.net.tls.certificates")
    gc.freeze()
    gc.enable()
    os.nice(NICENESS)  # Only now, or a busy worker would make the first request wait four times as long.
    uvloop.run(_serve(child, services, server))
    log.flush()


async def _serve(child: Child, services: Services, server: _Server) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
    await run_in_threadpool(int)  # The first call imports anyio's back end: see _IMPORTED_EARLY.
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(server.serve([]))
        counting = tasks.create_task(_count_evictions(services))
        await child.serve(server.on_order)
        counting.cancel()
        server.should_exit = True


async def _count_evictions(services: Services) -> None:
    while True:
        try:
            await asyncio.sleep(1)
        finally:
            services.refusals[KEY_EVICTIONS] = services.idempotency_keys.evictions
