"""Sends the operator's webhooks from their queue in the store, one at a time."""

import asyncio
import hmac
import json
import time
from collections.abc import Collection

import aiohttp

from keepwire import __version__
from keepwire.logs import log
from keepwire.settings.server import Settings
from keepwire.tenants.errors import StoreError
from keepwire.tenants.operator_events import Delivery, Queue, events_of
from keepwire.tenants.standing import Standing
from keepwire.tenants.store import Store
from keepwire.tenants.tables import Tables
from keepwire.webhooks.client import AttemptResult, load_libraries, send

_PAUSE = 0.5  # When nothing is due, and after a failure.


class OperatorWebhooks:
    def __init__(self, settings: Settings, tables: Tables) -> None:
        load_libraries()
        self._settings = settings
        self.queue = Queue(tables if isinstance(tables, Store) else Store(settings))
        self._queued: set[str] = set()

    def note(self, standings: dict[str, Standing], refused: Collection[tuple[str, str]], now: float) -> None:
        """Queues what is new. Blocks."""
        events = [
            event
            for owner, standing in standings.items()
            for event in events_of(owner, standing, refused, self._settings, now)
        ]
        if new := [event for event in events if event.id not in self._queued]:
            self.queue.add(new, now)
        self._queued = {event.id for event in events}

    async def keep_sending(self) -> None:
        while True:
            delivered = False
            try:
                delivered = await send_next(self._settings, self.queue)
            except StoreError:  # The job that keeps the roster says so in the log.
                pass
            except Exception:  # noqa: BLE001 - the delivery becomes due again.
                log.exception("cannot send the operator's webhook")
            if not delivered:
                await asyncio.sleep(_PAUSE)


async def send_next(settings: Settings, queue: Queue) -> bool:
    delivery = await asyncio.to_thread(queue.take, time.time())
    if delivery is None:
        return False
    result = await _post(settings, delivery)
    if not result.delivered:
        log.occasionally("the operator's webhook failed", event=delivery.event["name"], why=str(result))
    await asyncio.to_thread(queue.settle, delivery, result.delivered, str(result), time.time())
    return result.delivered


async def _post(settings: Settings, delivery: Delivery) -> AttemptResult:
    assert settings.operator_webhook and settings.operator_webhook_secret
    times = {"time_ms": time.time_ns() // 1_000_000, "created_ms": int(delivery.created * 1000)}
    body = json.dumps({"id": delivery.id, **times, **delivery.event}).encode()
    headers = {
        "Content-Type": "application/json",
        "User-Agent": f"keepwire/{__version__}",
        "X-Keepwire-Delivery": delivery.id,
        "X-Keepwire-Signature": hmac.digest(settings.operator_webhook_secret.encode(), body, "sha256").hex(),
    }
    async with aiohttp.ClientSession(auto_decompress=False) as session:
        return await send(session, settings.operator_webhook, headers, body)
