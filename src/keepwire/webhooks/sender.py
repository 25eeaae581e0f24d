"""Takes each delivery from its queue, through its attempts, to its end.

Endpoints share nothing that one of them could use up: each may always have a request out, and when all
the queues together are too large, it is the largest that loses.
"""

import asyncio
import random
import secrets
import time
from collections.abc import Iterable, Iterator
from heapq import heapify, heappop, heappush
from operator import attrgetter
from time import monotonic

from msgspec.structs import replace

from keepwire.logs import log
from keepwire.tenants.directory import Directory
from keepwire.webhooks.client import AttemptResult, WebhookClient
from keepwire.webhooks.delivery_log import DeliveryLog
from keepwire.webhooks.endpoint import Endpoint
from keepwire.webhooks.hooks import Hook, hooks_of
from keepwire.webhooks.journal import Journal
from keepwire.webhooks.records import Delivery, Event, Queued, Status

RETRY_FOR = 300.0
MAX_BACKOFF = 30.0
MAX_TOTAL_BYTES = 48 * 1024 * 1024
MAX_SHARED_REQUESTS = 256  # Beyond this, an endpoint gets only the one request that it may always have.
BATCH_EVENTS = 100
BATCH_BYTES = 64 * 1024  # Express refuses a body over 100 KB unless told otherwise.
_DELIVERY_OVERHEAD = 300  # Roughly the bytes of the objects around an event's text.
_EVENT_OVERHEAD = 150
_PROBE_INTERVAL = 0.1  # Seconds between attempts at an endpoint that is down.
_STEPS = 200  # For one endpoint in one turn of the loop.
_size = attrgetter("size")


class Sender:
    def __init__(
        self, directory: Directory, client: WebhookClient, journal: Journal, delivery_log: DeliveryLog
    ) -> None:
        self._directory, self._client, self._journal, self._delivery_log = (
            directory,
            client,
            journal,
            delivery_log,
        )
        self._endpoints: dict[str, dict[str, Endpoint]] = {}  # By app and hook, while they have work.
        self._awaiting_journal: set[Endpoint] = set()
        self._requests: set[asyncio.Task[None]] = set()
        self._size = 0
        self._last_stamp = 0
        self._id_suffix = secrets.token_hex(4)
        self.stopped = True

    def add(self, app_id: str, hook: Hook, event: Event) -> None:
        endpoint, size = self._endpoint(app_id, hook.key), len(event.text) + _EVENT_OVERHEAD
        # Pusher's Go and PHP SDKs fail a whole batch when they cannot decrypt one event in it.
        batched = hook.settings.batch and not event.channel.startswith("private-encrypted-")
        batch = endpoint.batch
        if batched and batch and len(batch.events) < BATCH_EVENTS and batch.size + size <= BATCH_BYTES:
            delivery = endpoint.batch = replace(batch, events=(*batch.events, event), size=batch.size + size)
        else:
            now, size = monotonic(), size + _DELIVERY_OVERHEAD
            delivery = Delivery(
                now, self._new_id(), app_id, hook.key, hook.shown_url, (event,), size, now + RETRY_FOR
            )
            if batched or not hook.settings.batch:
                endpoint.seal()
            if batched:
                endpoint.batch = delivery
            else:
                heappush(endpoint.waiting, delivery)
        self._journal.set_delivery(delivery.id, delivery)
        self._awaiting_journal.add(endpoint)
        self._grow(endpoint, size)

    def requeue(self, delivery: Delivery, now: float) -> None:
        """Gives a delivery from the journal or the delivery log a whole new period of retries."""
        endpoint = self._endpoint(delivery.app, delivery.hook)
        heappush(endpoint.waiting, replace(delivery, due=now, expires=now + RETRY_FOR))
        self._grow(endpoint, delivery.size)

    def retry(self, app_id: str, delivery_id: str) -> bool:
        if delivery := self._delivery_log.take_lost(app_id, delivery_id):
            self._journal.set_delivery(delivery.id, delivery)
            self._delivery_log.report(delivery, "retrying")
            self.requeue(delivery, monotonic())
        return any(
            endpoint.move_to_front(delivery_id) for endpoint in self._endpoints.get(app_id, {}).values()
        )

    def pending(self, app_id: str) -> int:
        return sum(map(len, self._endpoints.get(app_id, {}).values()))

    def tick(self, now: float) -> None:
        for app_id, endpoints in list(self._endpoints.items()):
            for key, endpoint in list(endpoints.items()):
                endpoint.seal_if_due(now)
                self._advance(endpoint, now)
                if not endpoint:
                    del endpoints[key]
                    self._awaiting_journal.discard(endpoint)
            if not endpoints:
                del self._endpoints[app_id]

    def journal_written(self) -> None:
        endpoints, self._awaiting_journal = self._awaiting_journal, set()
        for endpoint in endpoints:
            self._advance(endpoint, monotonic())

    async def wait_for_requests(self, timeout: float) -> None:
        if self._requests:
            await asyncio.wait(self._requests, timeout=timeout)

    async def drain(self, timeout: float) -> None:
        """Sends until nothing is due. It does not wait out a back-off."""
        deadline = monotonic() + timeout
        while (now := monotonic()) < deadline:
            self.tick(now)
            if not self._requests and not self._awaiting_journal:
                return
            await asyncio.sleep(0.005)

    async def close(self) -> None:
        self.stopped = True
        for request in self._requests:
            request.cancel()
        await asyncio.gather(*self._requests, return_exceptions=True)
        await self._client.close()

    def capture(self) -> Iterator[tuple[str, Queued]]:
        for app_id, endpoints in self._endpoints.items():
            for key, endpoint in endpoints.items():
                for number, part in enumerate(endpoint.parts()):
                    if part:
                        yield f"webhook-queued:{key}:{number}:{app_id}", Queued(part)

    def restore(self, records: Iterable[Queued]) -> None:
        for record in records:
            first, size = record.deliveries[0], sum(map(_size, record.deliveries))
            endpoint = self._endpoint(first.app, first.hook)
            endpoint.waiting += record.deliveries
            endpoint.size += size
            self._size += size
        for endpoint in self._all_endpoints():
            heapify(endpoint.waiting)

    def _endpoint(self, app_id: str, key: str) -> Endpoint:
        endpoints = self._endpoints.setdefault(app_id, {})
        if key not in endpoints:
            endpoints[key] = Endpoint()
        return endpoints[key]

    def _all_endpoints(self) -> Iterator[Endpoint]:
        return (endpoint for endpoints in self._endpoints.values() for endpoint in endpoints.values())

    def _new_id(self) -> str:
        """Ids sort by age, which is how the journal gives deliveries back in order."""
        self._last_stamp = max(self._last_stamp + 1, time.time_ns())
        return f"{self._last_stamp:016x}{self._id_suffix}"

    def _grow(self, endpoint: Endpoint, size: int) -> None:
        endpoint.size += size
        self._size += size
        while endpoint.overfull and endpoint.waiting:
            self._drop_next(endpoint)
        while self._size > MAX_TOTAL_BYTES:
            queues = [other for other in self._all_endpoints() if other.waiting or other.batch]
            if not queues:
                return
            self._drop_next(max(queues, key=_size))

    def _drop_next(self, endpoint: Endpoint) -> None:
        if not endpoint.waiting:
            endpoint.seal()
        self._end(endpoint, heappop(endpoint.waiting), "dropped", AttemptResult(error="the queue was full"))

    def _advance(self, endpoint: Endpoint, now: float) -> None:
        for _ in range(_STEPS):
            if self.stopped or not endpoint.waiting:
                return
            delivery = endpoint.waiting[0]
            if now > delivery.expires + 2 * MAX_BACKOFF:
                outcome = AttemptResult(error="its turn did not come in time")
                self._end(endpoint, heappop(endpoint.waiting), "failed", outcome)
                continue
            if endpoint.running and len(self._requests) >= MAX_SHARED_REQUESTS:
                return
            if not endpoint.may_start(delivery, now):
                return
            if self._journal.is_writing(delivery.id):
                # Journal first: if a crash lost the record of a member_added, no member_removed would follow.
                self._awaiting_journal.add(endpoint)
                return
            heappop(endpoint.waiting)
            delivery = endpoint.running[delivery.id] = replace(delivery, attempts=delivery.attempts + 1)
            request = asyncio.create_task(self._attempt(endpoint, delivery))
            self._requests.add(request)
            request.add_done_callback(self._requests.discard)

    async def _attempt(self, endpoint: Endpoint, delivery: Delivery) -> None:
        self._delivery_log.report(delivery, "sending")
        try:
            outcome = await self._post(delivery)
        except Exception:  # noqa: BLE001  Whatever went wrong, the queue must move on.
            log.exception("webhook attempt crashed", app=delivery.app)
            outcome = AttemptResult(error="internal error")
        del endpoint.running[delivery.id]
        now = monotonic()
        if outcome is None:
            self._end(
                endpoint, delivery, "abandoned", AttemptResult(error="the app no longer has this webhook")
            )
        elif outcome.delivered:
            endpoint.failures = 0
            self._end(endpoint, delivery, "delivered", outcome)
        else:
            self._attempt_failed(endpoint, delivery, outcome, now)
        self._advance(endpoint, now)

    async def _post(self, delivery: Delivery) -> AttemptResult | None:
        policy = self._directory.by_identity.get(delivery.app)
        if policy is None:  # Worth retrying: after a start, stored apps may arrive later than the journal.
            return AttemptResult(error="the app is unknown")
        hook = next((hook for hook in hooks_of(policy.settings) if hook.key == delivery.hook), None)
        return await self._client.post(policy, hook.settings, delivery) if hook else None

    def _attempt_failed(
        self, endpoint: Endpoint, delivery: Delivery, outcome: AttemptResult, now: float
    ) -> None:
        endpoint.failures += 1
        endpoint.next_probe_at = now + _PROBE_INTERVAL
        self._delivery_log.count(delivery.app, "failed_attempts")
        if outcome.refused or now >= delivery.expires:
            self._end(endpoint, delivery, "refused" if outcome.refused else "failed", outcome)
            return
        backoff = min(2 ** min(delivery.attempts - 1, 10), MAX_BACKOFF) * random.uniform(0.8, 1)
        heappush(endpoint.waiting, replace(delivery, due=min(now + backoff, delivery.expires)))
        self._delivery_log.report(delivery, "retrying", outcome)
        log.occasionally("webhook will be retried", app=delivery.app, hook=_host(delivery), why=_why(outcome))

    def _end(self, endpoint: Endpoint, delivery: Delivery, status: Status, outcome: AttemptResult) -> None:
        endpoint.size -= delivery.size
        self._size -= delivery.size
        self._journal.set_delivery(delivery.id, None)
        self._delivery_log.close(delivery, status, outcome)
        if status != "delivered":
            log.occasionally(f"webhook {status}", app=delivery.app, hook=_host(delivery), why=_why(outcome))


def _host(delivery: Delivery) -> str:
    """Some services put the secret in the path, so logs leave that out too."""
    return delivery.url.split("/", 3)[2]


def _why(outcome: AttemptResult) -> str:
    return outcome.error or f"HTTP {outcome.http_status}"
