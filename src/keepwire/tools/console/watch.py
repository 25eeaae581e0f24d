"""The periodic job that reads where accounts stand, for the gauges and for the operator's webhooks."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable

from keepwire.logs import log
from keepwire.settings.server import Settings
from keepwire.tenants.errors import StoreError
from keepwire.tenants.standing import Live, Standing, Standings
from keepwire.tenants.tables import Tables
from keepwire.tools.console.sampler import Sampler

# Quotas that another process keeps: an app's identity, the quota's name, what is used, and the limit.
Source = Callable[[], Awaitable[Iterable[tuple[str, str, int, int]]]]

INTERVAL = 2.0
_SHARE_OF_TIME = 0.02  # With very many apps it reads less often.
_FULL = ("app_connections", "plan_connections")


class Watch:
    def __init__(self, settings: Settings, tables: Tables, sampler: Sampler) -> None:
        self._sampler = sampler
        self.standings = Standings(settings, tables)
        self.sources: list[Source] = []
        self.latest: dict[str, Standing] = {}  # Empty while the store is down.
        self.undelivered: Counter[str] | None = None
        self._further: list[tuple[str, str, int, int]] = []
        self._refusals: Counter[tuple[str, str]] | None = None
        self.operator = None
        if settings.operator_webhook:  # It takes SQLAlchemy and aiohttp.
            from keepwire.tools.console.operator_webhooks import OperatorWebhooks

            self.operator = OperatorWebhooks(settings, tables)

    def live(self) -> Live:
        sample, connections = self._sampler.latest, None
        if sample and not sample.error:
            connections = {
                identity: app["connections"] for identity, app in sample.apps.items() if app["connections"]
            }
        return Live(connections, self._further)

    async def run(self) -> None:
        await asyncio.gather(self._keep_reading(), *([self.operator.keep_sending()] if self.operator else []))

    async def step(self) -> float:
        """Returns the processor time that it took."""
        self._further = [quota for source in self.sources for quota in await source()]
        return await asyncio.to_thread(self._read_and_queue)

    async def _keep_reading(self) -> None:
        while True:
            cost = 0.0
            try:
                cost = await self.step()
            except StoreError:  # The job that keeps the roster says so in the log.
                self.latest, self.undelivered = {}, None
            except Exception:  # noqa: BLE001 - the next reading sees the same causes.
                log.exception("cannot read where accounts stand")
            await asyncio.sleep(min(max(INTERVAL, cost / _SHARE_OF_TIME), 5 * INTERVAL))

    def _read_and_queue(self) -> float:
        began, now = time.thread_time(), time.time()
        self.latest = self.standings.read(now, self.live())
        if self.operator:
            refusals = self._read_refusals()
            refused = refusals - self._refusals if refusals and self._refusals is not None else ()
            self.operator.note(self.latest, refused, now)
            self._refusals, self.undelivered = refusals, self.operator.queue.undelivered()
        return time.thread_time() - began

    def _read_refusals(self) -> Counter[tuple[str, str]] | None:
        sample = self._sampler.latest
        if sample is None or sample.error:
            return self._refusals
        return Counter(
            {
                (app["app_id"], cause): app["refusals"][cause]
                for app in sample.apps.values()
                for cause in _FULL
                if cause in app["refusals"]
            }
        )
