"""`python -m keepwire.acme`, the program that serves port 80 and keeps the domains' certificate fresh."""

import asyncio
import json
import os
from contextlib import suppress

import uvloop

from keepwire.certificates.redirect import Site, Visit
from keepwire.certificates.schedule import keep_renewed
from keepwire.certificates.state import refusals_path
from keepwire.child import Child
from keepwire.logs import log
from keepwire.settings.server import Settings
from keepwire.system import files
from keepwire.system.control import ask_async

NICENESS = 5
_LAST_REQUESTS_SECONDS = 0.5


async def _tls_port(settings: Settings) -> int:
    assert settings.tls_address
    if port := settings.tls_address[1]:
        return port
    status = await ask_async(settings.data_dir / "run" / "control.sock", {"command": "status"})
    return int(status["addresses"]["tls"][0].rpartition(":")[2])


async def _publish_refusals(site: Site) -> None:
    published = None
    while True:
        if site.refusals != published:
            with suppress(OSError):
                files.replace(refusals_path(site.settings.data_dir), json.dumps(site.refusals).encode())
                published = site.refusals.copy()
        await asyncio.sleep(1)


async def _serve(child: Child) -> None:
    loop, site = asyncio.get_running_loop(), Site(child.settings, await _tls_port(child.settings))
    servers = [
        await loop.create_server(lambda: Visit(site), sock=sock, backlog=4096)
        for sock in child.listeners["acme"]
    ]
    os.nice(NICENESS)
    async with asyncio.TaskGroup() as tasks:
        jobs = tasks.create_task(keep_renewed(child.settings)), tasks.create_task(_publish_refusals(site))
        await child.serve()
        for job in jobs:
            job.cancel()
    for server in servers:
        server.close()
    if site.open:
        await asyncio.sleep(_LAST_REQUESTS_SECONDS)


if __name__ == "__main__":
    uvloop.run(_serve(Child.from_keeper()))
    log.flush()
