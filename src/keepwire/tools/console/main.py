"""The console process, as the keeper starts it."""

import asyncio
import ctypes
import gc
import os
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from typing import Any, cast

import uvicorn
import uvloop
from fastapi.concurrency import run_in_threadpool

from keepwire.child import Child
from keepwire.logs import log
from keepwire.tenants.errors import StoreError
from keepwire.tools.console.app import create_app
from keepwire.tools.console.connections import PATIENCE, Connection, Connections
from keepwire.tools.console.credentials import console_link
from keepwire.tools.console.services import Services

NICENESS = 5  # Beside a saturated worker it gets a quarter of the core, enough for 100 polls a second.
SYNC_INTERVAL = 0.2
_LAST_REQUESTS_SECONDS = 0.5
_THREADS = 32  # Well over what strangers and any one tenant may occupy, however few cores there are.
# Libraries import these at first use, and by then a deploy may have deleted this release's folder.
_IMPORTED_EARLY = ("argon2", "pydantic.dataclasses")
_M_MMAP_THRESHOLD = -3


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, services: Services) -> None:
        super().__init__(config)
        self._services = services

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        settings, refusals = self._services.settings, self._services.refusals
        await super().startup([] if settings.console_tls else sockets)
        if settings.console_tls:
            from keepwire.certificates.listener import TlsListener

            protocol: Any = self.config.http_protocol_class
            connect = partial(protocol, config=self.config, server_state=self.server_state, app_state={})
            listener = TlsListener(settings, sockets or (), connect, lambda cause: refusals.update([cause]))
            self.servers.append(cast(asyncio.Server, listener))

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # keepwire.child handles signals, not uvicorn.

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn would at once close connections whose request is still on its way."""
        for server in self.servers:
            server.close()
        self.server_state.default_headers.append((b"connection", b"close"))
        if self.server_state.connections or self._services.settings.console_tls:
            await asyncio.sleep(_LAST_REQUESTS_SECONDS)
        await super().shutdown(sockets)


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
    services = Services(child.settings)
    config = configure(services)
    config.load()
    for module in _IMPORTED_EARLY:
        import_module(module)
    if child.settings.certificates:
        import_module("keepwire.certificates.listener")
    gc.freeze()
    # Lowered only after loading, or a busy worker would slow an upgrade. Later threads inherit it.
    os.nice(NICENESS)
    uvloop.run(_serve(child, services, _Server(config, services)))
    log.flush()


async def _serve(child: Child, services: Services, server: uvicorn.Server) -> None:
    listeners, stopping = child.listeners["console"], threading.Event()
    syncing = threading.Thread(
        target=_keep_in_sync, args=(services, listeners[0].dup(), stopping), daemon=True
    )
    syncing.start()
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
    await run_in_threadpool(int)  # The first call imports anyio's back end: see _IMPORTED_EARLY.
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(server.serve(listeners))
        jobs = [tasks.create_task(job.run()) for job in (services.recorder, services.watch)]
        await child.serve()
        for job in jobs:
            job.cancel()
        server.should_exit = True
        stopping.set()
    await asyncio.to_thread(syncing.join, 2)


def _keep_in_sync(services: Services, listener: socket.socket, stopping: threading.Event) -> None:
    with listener:
        _print_first_link(services, *listener.getsockname()[:2])
    while not stopping.wait(SYNC_INTERVAL):
        try:
            services.sync.step()
        except Exception:  # noqa: BLE001 - without this thread no change would reach the workers.
            log.exception("cannot keep the workers in step with the store")
    with suppress(StoreError, OSError):  # The next start stores whatever this misses.
        services.sync.move_usage()


def _print_first_link(services: Services, host: str, port: int) -> None:
    """On standard output: it is a secret, and logs are shipped elsewhere."""
    with suppress(StoreError, OSError):
        if secret := services.credentials.first_link():
            url = console_link(services.settings, f"{host}:{port}", secret)
            os.write(
                1, f"\nOpen the console (works once; `keepwire login` prints another):\n  {url}\n\n".encode()
            )
