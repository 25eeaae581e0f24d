"""Starts the worker and its controls, says where they are, and cleans up after them."""

import asyncio
import json
import secrets
import signal
from pathlib import Path
from tempfile import TemporaryDirectory

from aiohttp import web

from keepwire.logs import log
from keepwire.settings.server import Settings
from keepwire.settings.tenancy import App
from keepwire.system.sockets import bind_tcp, raise_descriptor_limit, tune_for_clients
from keepwire.tools.ephemeral.controls import Controls
from keepwire.tools.ephemeral.server import Ephemeral

# A production file may be given. These would reach what it runs on, or need a keeper.
_LEFT_OUT = {
    *("data_dir", "host", "port", "listen", "proxy_protocol", "workers", "redis", "database", "intake"),
    *("tls_host", "tls_port", "tls_cert", "tls_key", "domain", "console_tls"),
}


async def run(given: Settings, host: str, port: int) -> None:
    """Until a signal. Raises OSError if it cannot listen."""
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        loop.add_signal_handler(number, stop.set)
    raise_descriptor_limit()
    log.configure("ephemeral", given.log_format)
    with (
        bind_tcp(host, port) as public,
        bind_tcp(host, 0) as control,
        TemporaryDirectory(prefix="keepwire-ephemeral-") as folder,
    ):
        tune_for_clients(public)
        server = Ephemeral(_settings(given, Path(folder) / "data"), public)
        prefix = f"/{secrets.token_hex(16)}"  # Whoever knows it can sign as anyone.
        runner = web.AppRunner(Controls(server).application(prefix), access_log=None, shutdown_timeout=2)
        await server.open()
        await runner.setup()
        await web.SockSite(runner, control).start()
        app, port = server.settings.apps[0], public.getsockname()[1]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        origin = f"http://[{host}]" if ":" in host else f"http://{host}"
        facts = {"url": f"{origin}:{port}{given.path_prefix}", "host": host, "port": port}
        facts |= {"app_id": app.id, "key": app.key, "secret": app.secret}
        print(json.dumps(facts | {"control_url": f"{origin}:{control.getsockname()[1]}{prefix}"}), flush=True)
        await stop.wait()
        await runner.cleanup()
        await server.close()
    log.flush()


def _settings(given: Settings, data_dir: Path) -> Settings:
    kept = {name: getattr(given, name) for name in given.model_fields_set - _LEFT_OUT}
    apps = given.apps or (App(id="1", key=secrets.token_hex(10), secret=secrets.token_hex(16)),)
    return Settings().model_copy(update=kept | {"data_dir": data_dir, "apps": apps})
