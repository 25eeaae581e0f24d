"""Each back end's health, restarts and memory, from its own /metrics."""

import asyncio
import re
from contextlib import suppress

import aiohttp
import msgspec
from yarl import URL

from keepwire.tools.intake.backends import Backends

_INTERVAL = 5.0
_TIMEOUT = 3.0
_MAX_PAGE = 8 * 1024 * 1024
_UNFILTERED = re.compile(rb'^flag\{name="search\.ignoreExtraFiltersAtLabelsAPI", ?value="true"', re.MULTILINE)


class Health(msgspec.Struct):
    """What is not known is None."""

    name: str
    address: str
    up: bool | None = None
    error: str | None = None
    restarts: int = 0
    started_at: float | None = None
    memory: float | None = None
    memory_limit: float | None = None
    unfiltered_labels: bool = False  # It ignores the tenant's label on the label and series endpoints.


class Monitor:
    def __init__(self, backends: Backends) -> None:
        self._backends = backends
        self.health = {name: Health(name, str(URL(base).origin())) for name, base in backends.bases.items()}
        self._checked = asyncio.Event()

    async def run(self) -> None:
        while True:
            await asyncio.gather(*map(self._check, self.health.values()))
            self._checked.set()
            await asyncio.sleep(_INTERVAL)

    async def labels_would_leak(self) -> bool:
        await self._checked.wait()
        return self.health.get("metrics_read", self.health["metrics"]).unfiltered_labels

    async def _check(self, health: Health) -> None:
        url, page = f"{self._backends.bases[health.name]}/metrics", bytearray()
        try:
            async with (
                asyncio.timeout(_TIMEOUT),
                self._backends.session.get(url, allow_redirects=False) as answer,
            ):
                health.error = None if answer.status == 200 else f"/metrics answered {answer.status}"
                while len(page) < _MAX_PAGE and (chunk := await answer.content.readany()):
                    page += chunk
        except TimeoutError:
            health.error = f"no answer within {_TIMEOUT:g} s"
        except aiohttp.ClientError as error:
            health.error = f"cannot be reached ({type(error).__name__})"
        health.up = health.error is None
        health.memory = _figure(page, b"process_resident_memory_bytes")
        health.memory_limit = _figure(page, b"vm_available_memory_bytes")
        if health.up:
            health.unfiltered_labels = bool(_UNFILTERED.search(page))
            if started_at := _figure(page, b"vm_app_start_timestamp"):
                health.restarts += health.started_at not in (None, started_at)
                health.started_at = started_at


def _figure(page: bytearray, name: bytes) -> float | None:
    with suppress(ValueError):
        if found := re.search(rb"^%b ([0-9.e+]+)" % name, page, re.MULTILINE):
            return float(found[1])
    return None
