"""The intake process, as the keeper starts it."""

import gc
import os
import sys

import uvloop

from keepwire.child import Child
from keepwire.intake.service import Service
from keepwire.logs import log

NICENESS = 10


async def _serve(child: Child) -> None:
    settings, shared = child.settings, None
    assert settings.intake
    if settings.redis:
        from keepwire.intake.shared import Shared

        shared = Shared(settings.redis)
    service = Service(settings, settings.intake, shared)
    gc.freeze()
    sys.setswitchinterval(0.001)  # Beside a thread that decodes, the loop waits this long at each call.
    await service.start(child.listeners["intake"])
    os.nice(
        NICENESS
    )  # On a shared core, broadcasts come first. Only now, so that they cannot slow an upgrade.
    await child.serve()
    await service.stop()


if __name__ == "__main__":
    uvloop.run(_serve(Child.from_keeper()))
    log.flush()
