"""The intake process, as the keeper starts it."""

import ctypes
import gc
import os
import sys
from contextlib import suppress

import uvloop

from keepwire.child import Child
from keepwire.logs import log
from keepwire.settings.values import MB
from keepwire.tools.intake.service import Service

NICENESS = 5
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def _reuse_freed_memory() -> None:
    """glibc may give a request's buffers back to the kernel, and the next pays for each page."""
    with suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 8 * MB)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 32 * MB)
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)  # Or each thread would keep what it once needed.


async def _serve(child: Child) -> None:
    settings, shared = child.settings, None
    assert settings.intake
    if settings.redis:
        from keepwire.tools.intake.shared import Shared

        shared = Shared(settings.redis)
    service = Service(settings, settings.intake, shared)
    gc.freeze()
    _reuse_freed_memory()
    sys.setswitchinterval(0.001)  # The loop waits this long for the GIL while a thread decodes.
    await service.start(child.listeners["intake"])
    # On a shared core, broadcasts come first. Lowered only after starting, or they would slow an upgrade.
    os.nice(NICENESS)
    await child.serve()
    await service.stop()


def main() -> None:
    uvloop.run(_serve(Child.from_keeper()))
    log.flush()
