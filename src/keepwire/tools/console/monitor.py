"""What goes on while nobody looks: the roster, usage, charts, accounts' standings, and the figures."""

import asyncio
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from keepwire.logs import log
from keepwire.settings.server import Settings
from keepwire.tenants.errors import StoreError
from keepwire.tenants.sync import Sync
from keepwire.tenants.tables import SqliteTables, Tables, store_file
from keepwire.tools.console import certificates, metrics
from keepwire.tools.console.charts import Charts, Recorder
from keepwire.tools.console.folder_metrics import folder_metrics
from keepwire.tools.console.sampler import Sample, Sampler
from keepwire.tools.console.telemetry import intake_metrics, intake_quotas
from keepwire.tools.console.watch import Watch
from keepwire.tools.console.workers import ClusterWorkers, Json, Workers

SYNC_INTERVAL = 0.2
KEY_EVICTIONS = "key_evictions"  # Among a dashboard's counts, whose others are causes of refusals.


class Monitor:
    """`counts` gives those of all the dashboards that this console has started."""

    def __init__(self, settings: Settings, counts: Callable[[], Counter[str]] = Counter) -> None:
        self.settings, self._counts = settings, counts
        self.refusals: Counter[str] = Counter()
        self.tables = _open_tables(settings)
        self.workers = Workers(settings.data_dir / "run", settings.workers)
        self._sampler = self._machine_sampler = Sampler(self.workers)
        if settings.redis:  # /metrics alone covers only this machine, since Prometheus scrapes every one.
            self._sampler = Sampler(ClusterWorkers(settings))
        self._sync = Sync(settings, self.tables)
        self.watch = Watch(settings, self.tables, self._sampler)
        if settings.intake:
            self.watch.sources.append(partial(intake_quotas, settings))
        self._recorder = Recorder(self._sampler, Charts(settings.data_dir), self.watch.standings.account_of)

    async def run(self) -> None:
        """When it is cancelled, it stores the last usage."""
        stopping = threading.Event()
        syncing = threading.Thread(target=self._keep_in_sync, args=(stopping,), daemon=True)
        syncing.start()
        try:
            await asyncio.gather(self._recorder.run(), self.watch.run())
        finally:
            stopping.set()
            await asyncio.to_thread(syncing.join, 2)

    async def answer(self, question: str) -> Any:
        """A dashboard's. After an install in place it may be of a later release, so these must stay."""
        match question:
            case "status":
                return self.status()
            case "metrics":
                return await self.metrics()
            case "rates":
                rates = self._recorder.rates
                return rates and {identity: rate for identity, rate in rates.items() if rate}
            case "live":
                return self.watch.live()
        return None

    def status(self) -> Json:
        counts = self.refusals + self._counts()
        return {
            "store_error": self._sync.problem,
            "store_failures": self._sync.failures,
            "key_evictions": counts.pop(KEY_EVICTIONS, 0),
            "refusals": dict(counts),
        }

    async def stats(self) -> tuple[int, bytes]:
        return stats_of(await self._sampler.fresh(), self.status(), self.settings)

    async def metrics(self) -> str:
        sample = await self._machine_sampler.fresh()
        order = certificates.order_status(self.settings)
        text = await asyncio.to_thread(metrics.render, sample, self.status(), order, self.watch)
        text += await asyncio.to_thread(folder_metrics, self.settings.data_dir)
        return text + await intake_metrics(self.settings)

    def _keep_in_sync(self, stopping: threading.Event) -> None:
        while not stopping.wait(SYNC_INTERVAL):
            try:
                self._sync.step()
            except Exception:  # noqa: BLE001 - without this thread no change would reach the workers.
                log.exception("cannot keep the workers in step with the store")
        with suppress(StoreError, OSError):  # The next start stores whatever this misses.
            self._sync.move_usage()


def stats_of(sample: Sample, status: Json, settings: Settings) -> tuple[int, bytes]:
    """The status and the body of /stats."""
    sums: Json = {"error": sample.error, "totals": None, "apps": None}
    if not sample.error:
        sums = {"totals": {"apps": len(sample.apps), **sample.totals}, "apps": list(sample.apps.values())}
    return 503 if sample.error else 200, msgspec.json.encode(sums | health_of(sample, status, settings))


def health_of(sample: Sample, status: Json, settings: Settings) -> Json:
    order = certificates.order_status(settings)
    return {
        "acme": order,
        "certificate_warnings": certificates.warnings(sample, order),
        "memory": sample.memory and sample.memory.as_json(),
        "workers": sample.nodes,
        "keeper": sample.keeper,
        "console": status,
    }


def _open_tables(settings: Settings) -> Tables:
    if not settings.database:
        return SqliteTables(store_file(settings))
    from keepwire.tenants.store import Store

    return Store(settings)
