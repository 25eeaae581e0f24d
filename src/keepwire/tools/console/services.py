"""The parts that routes work with."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from typing import Annotated, Any

from fastapi import Depends, Request

from keepwire.settings.server import Settings
from keepwire.settings.tenancy import Account
from keepwire.tenants.idempotency import Keys
from keepwire.tenants.operator_events import Queue
from keepwire.tenants.registry import Registry
from keepwire.tenants.standing import Live, Standing, Standings
from keepwire.tools.console.authenticator import Authenticator
from keepwire.tools.console.charts import Charts
from keepwire.tools.console.credentials import Credentials
from keepwire.tools.console.sampler import Sampler
from keepwire.tools.console.workers import ClusterWorkers, Workers


class Services:
    def __init__(self, settings: Settings, ask: Callable[[str], Any], refusals: Counter[str]) -> None:
        """`ask` puts a question to the console's `Monitor`, and blocks."""
        self.settings, self._ask, self.refusals = settings, ask, refusals
        self.registry = Registry(settings)
        self.credentials = Credentials(self.registry)
        self.authenticator = Authenticator(self.registry, self.credentials)
        run_dir = settings.data_dir / "run"
        self.workers = ClusterWorkers(settings) if settings.redis else Workers(run_dir, settings.workers)
        self.sampler = Sampler(self.workers)
        self.idempotency_keys = Keys(self.registry.store)
        self.operator_queue = Queue(self.registry.store)
        self.charts = Charts(settings.data_dir)
        self._standings = Standings(settings, self.registry.store)

    async def ask(self, question: str) -> Any:
        return await asyncio.to_thread(self._ask, question)

    def standings(self, only: Account | None) -> dict[str, Standing]:
        """With usage as the store has it now, and connections as the workers last gave them. Blocks."""
        return self._standings.read(time.time(), Live(*self._ask("live")), only)


async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


Console = Annotated[Services, Depends(_services)]
