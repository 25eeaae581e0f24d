"""The parts that routes work with."""

from collections import Counter
from functools import partial
from typing import Annotated

from fastapi import Depends, Request

from keepwire.settings.server import Settings
from keepwire.tenants.idempotency import Keys
from keepwire.tenants.registry import Registry
from keepwire.tenants.sync import Sync
from keepwire.tools.console.authenticator import Authenticator
from keepwire.tools.console.charts import Charts, Recorder
from keepwire.tools.console.credentials import Credentials
from keepwire.tools.console.sampler import Sampler
from keepwire.tools.console.telemetry import intake_quotas
from keepwire.tools.console.watch import Watch
from keepwire.tools.console.workers import ClusterWorkers, Workers


class Services:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.registry = Registry(settings)
        self.sync = Sync(self.registry)
        self.credentials = Credentials(self.registry)
        self.authenticator = Authenticator(self.registry, self.credentials)
        self.workers = Workers(settings.data_dir / "run", settings.workers)
        self.sampler = self.machine_sampler = Sampler(self.workers)
        if settings.redis:  # /metrics alone covers only this machine, since Prometheus scrapes every one.
            self.workers = ClusterWorkers(settings)
            self.sampler = Sampler(self.workers)
        self.idempotency_keys = Keys(self.registry.store)
        self.watch = Watch(settings, self.registry.store, self.sampler)
        if settings.intake:
            self.watch.sources.append(partial(intake_quotas, settings))
        self.charts = Charts(settings.data_dir)
        self.recorder = Recorder(self.sampler, self.charts, self.watch.standings.account_of)
        self.refusals: Counter[str] = Counter()


async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


Console = Annotated[Services, Depends(_services)]
