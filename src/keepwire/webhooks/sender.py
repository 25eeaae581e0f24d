"""Takes each delivery from its queue, through its attempts, to its end.

Owners take turns, a few steps in each turn of the loop. Each may always have a request out, and when all the
queues together are too large, it is the largest owner that loses.
"""

import asyncio
import random
import secrets
import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from heapq import heapify, heappop, heappush
from operator import attrgetter
from time import monotonic

from msgspec.structs import replace

from keepwire.limits.budget import Budget
from keepwire.logs import log
from keepwire.protocol.names import Invalid
from keepwire.tenants.directory import Directory
from keepwire.webhooks.client import AttemptResult, WebhookClient
from keepwire.webhooks.delivery_log import DeliveryLog
from keepwire.webhooks.endpoint import Endpoint
from keepwire.webhooks.hooks import Hook, hook_for, hooks_of
from keepwire.webhooks.journal import Journal
from keepwire.webhooks.queues import Queues
from keepwire.webhooks.records import Delivery, Event, Queued, Status

RETRY_FOR = 300.0
MAX_BACKOFF = 30.0
BATCH_EVENTS = 100
BATCH_BYTES = 64 * 1024  # Express refuses a body over 100 KB unless told otherwise.
_DELIVERY_OVERHEAD = 300  # Roughly the bytes of the objects around an event's text.
_EVENT_OVERHEAD = 150
_PROBE_INTERVAL = 0.1  # Seconds between attempts at an endpoint that is down.
_STEPS_A_TURN = 100  # Of the loop. Looking at an endpoint, or giving a delivery up, is one step.
_STEPS_TO_START = 25
_DROPS_AT_ONCE = 32
_FULL = AttemptResult(error="the queue was full")
_size, _id = attrgetter("size"), attrgetter("id")


class Sender:
    def __init__(
        self,
        directory: Directory,
        client: WebhookClient,
        journal: Journal,
        delivery_log: DeliveryLog,
        queues: Queues,
        max_requests: int,
    ) -> None:
        self._directory, self._client, self._journal = directory, client, journal
        self._delivery_log, self._queues = delivery_log, queues
        self.requests: Budget[str] = Budget(max_requests)
        self._tasks: set[asyncio.Task[None]] = set()
        self._ready: dict[str, OrderedDict[Endpoint, None]] = {}  # By owner, those that may have work now.
        self._turns: OrderedDict[str, None] = (
            OrderedDict()
        )  # Their owners, less those with no request to spare.
        self._awaiting_journal: dict[Endpoint, None] = {}
        self._next_turn: asyncio.Handle | None = None
        self._last_stamp = 0
        self._id_suffix = secrets.token_hex(4)
        self.stopped = True

    def add(self, app_id: str, hook: Hook, event: Event) -> None:
        endpoint, size = self._queues.open(app_id, hook.key), len(event.text) + _EVENT_OVERHEAD
        budget = self._queues.budget
        if budget.used > budget.limit * 9 // 8 and budget.largest() == endpoint.owner:
            self._delivery_log.count(app_id, "dropped")  # It adds faster than its oldest can be dropped.
            self._make_room(endpoint)
            return
        # Pusher's Go and PHP SDKs fail a whole batch when they cannot decrypt one event in it.
        batched = hook.settings.batch and not event.channel.startswith("private-encrypted-")
        batch = endpoint.batch
        if batched and batch and len(batch.events) < BATCH_EVENTS and batch.size + size <= BATCH_BYTES:
            delivery = endpoint.batch = replace(batch, events=(*batch.events, event), size=batch.size + size)
        else:
            now, size = monotonic(), size + _DELIVERY_OVERHEAD
            delivery = Delivery(
                now,
                self._new_id(),
                app_id,
                hook.key,
                hook.shown_url,
                (event,),
                size,
                now + RETRY_FOR,
                place=hook.place,
            )
            if batched or not hook.settings.batch:
                endpoint.seal()
            if batched:
                endpoint.batch = delivery
            else:
                heappush(endpoint.waiting, delivery)
        self._journal.set_delivery(endpoint.owner, delivery.id, delivery)
        self._awaiting_journal[endpoint] = None
        self._queues.grow(endpoint, size)
        self._make_room(endpoint)

    def requeue(self, delivery: Delivery, now: float, *, first: bool = False) -> None:
        """Gives a delivery a whole new period of retries. One that the journal has as given up stays so."""
        if delivery.ending:
            self._delivery_log.keep(delivery, is_saved=True)
            return
        endpoint = self._queues.open(delivery.app, delivery.hook)
        self._follow(delivery.id)
        self._queues.grow(endpoint, delivery.size)
        self._make_room(endpoint)  # Before it is in the queue, which drops from its front.
        heappush(endpoint.waiting, replace(delivery, due=0.0 if first else now, expires=now + RETRY_FOR))
        if first:
            endpoint.next_probe_at = 0.0

    def retry(self, app_id: str, delivery_id: str) -> bool:
        if delivery := self._delivery_log.find_lost(app_id, delivery_id):
            hook = self._hook_for(delivery)
            self._delivery_log.release(delivery)
            self._send_again(delivery, hook, first=True)
            return True
        for endpoint in self._queues.of_app(app_id):
            if delivery := endpoint.find(delivery_id):
                hook = self._hook_for(delivery)
                endpoint.remove(delivery)
                self._queues.grow(endpoint, -delivery.size)
                self._send_again(delivery, hook, first=True)
                return True
        return False

    def retry_all(self, app_id: str) -> Iterator[bool]:
        """Gives, for each that was given up, whether it is queued again. The caller may pause in between."""
        for delivery in sorted(self._delivery_log.lost(app_id), key=_id):
            policy = self._directory.by_identity.get(app_id)
            hook = hook_for(policy.settings, delivery) if policy else None
            if hook is None or self._delivery_log.find_lost(app_id, delivery.id) is not delivery:
                yield False
                continue
            self._delivery_log.release(delivery)
            self._send_again(delivery, hook, first=False)
            yield True

    def pending(self, app_id: str) -> int:
        return sum(map(len, self._queues.of_app(app_id)))

    def tick(self, now: float) -> None:
        for endpoint in self._queues.some():
            endpoint.seal_if_due(now)
            if endpoint.has_work(now):
                self._wake(endpoint)
            elif not endpoint:
                self._queues.close(endpoint)
        self._take_turns(now)

    def journal_written(self) -> None:
        endpoints, self._awaiting_journal = self._awaiting_journal, {}
        for endpoint in endpoints:
            self._wake(endpoint)
        self._schedule_turns()

    async def wait_for_requests(self, timeout: float) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout)

    async def drain(self, timeout: float) -> None:
        """Sends until nothing is due. It does not wait out a back-off."""
        deadline = monotonic() + timeout
        while (now := monotonic()) < deadline:
            self.tick(now)
            if not self._tasks and not self._awaiting_journal and not self._turns:
                return
            await asyncio.sleep(0.005)

    async def close(self) -> None:
        self.stopped = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._client.close()

    def capture(self) -> Iterator[tuple[str, Queued]]:
        for endpoint in self._queues:
            for number, part in enumerate(endpoint.parts()):
                if part:
                    yield f"webhook-queued:{endpoint.hook}:{number}:{endpoint.app}", Queued(part)

    def restore(self, records: Iterable[Queued]) -> None:
        for record in records:
            endpoint = self._queues.open(record.deliveries[0].app, record.deliveries[0].hook)
            endpoint.waiting += record.deliveries
            self._queues.grow(endpoint, sum(map(_size, record.deliveries)))
            self._follow(max(map(_id, record.deliveries)))
        for endpoint in self._queues:
            heapify(endpoint.waiting)

    def _hook_for(self, delivery: Delivery) -> Hook:
        policy = self._directory.by_identity.get(delivery.app)
        if policy is None or (hook := hook_for(policy.settings, delivery)) is None:
            raise Invalid("none of the app's webhooks wants this delivery's events any more")
        return hook

    def _send_again(self, delivery: Delivery, hook: Hook, *, first: bool) -> None:
        delivery = replace(delivery, hook=hook.key, url=hook.shown_url, place=hook.place)
        self._delivery_log.report(delivery, "retrying")
        delivery = replace(delivery, ending=None)
        self._journal.set_delivery(self._queues.open(delivery.app, hook.key).owner, delivery.id, delivery)
        self.requeue(delivery, monotonic(), first=first)

    def _new_id(self) -> str:
        """Ids sort by age, which is how the journal gives deliveries back in order."""
        self._last_stamp = max(self._last_stamp + 1, time.time_ns())
        return f"{self._last_stamp:016x}{self._id_suffix}"

    def _follow(self, delivery_id: str) -> None:
        """New ids must sort after an earlier process's, even if its clock was ahead."""
        self._last_stamp = max(self._last_stamp, int(delivery_id[:16], 16))

    def _make_room(self, grown: Endpoint) -> None:
        for _ in range(_DROPS_AT_ONCE):
            if not grown.overfull or not grown.waiting:
                break
            self._drop_next(grown)
        if self._queues.budget.over and (largest := self._queues.largest()) is not None:
            enough = largest.size * 7 // 8  # Finding it looks at many, so it gives up a good amount.
            for _ in range(_DROPS_AT_ONCE):
                if largest.size <= enough or not (largest.waiting or largest.batch):
                    break
                self._drop_next(largest)

    def _drop_next(self, endpoint: Endpoint) -> None:
        if not endpoint.waiting:
            endpoint.seal()
        self._end(endpoint, heappop(endpoint.waiting), "dropped", _FULL)

    def _wake(self, endpoint: Endpoint) -> None:
        if endpoint.owner not in self._ready:
            self._ready[endpoint.owner] = OrderedDict()
        self._ready[endpoint.owner][endpoint] = self._turns[endpoint.owner] = None

    def _schedule_turns(self) -> None:
        if self._turns and not self._next_turn and not self.stopped:
            self._next_turn = asyncio.get_running_loop().call_soon(lambda: self._take_turns(monotonic()))

    def _take_turns(self, now: float) -> None:
        if self._next_turn:
            self._next_turn.cancel()
        self._next_turn, steps = None, _STEPS_A_TURN
        while self._turns and steps > 0 and not self.stopped:
            owner, _ = self._turns.popitem(last=False)
            if owner in self.requests.held and not self.requests.admits(owner, 1):
                continue  # Until one of its requests ends, or the next tick.
            endpoints = self._ready[owner]
            endpoint, _ = endpoints.popitem(last=False)
            if taken := self._advance(endpoint, now):
                endpoints[endpoint] = None
            steps -= taken or 1
            if endpoints:
                self._turns[owner] = None
            else:
                del self._ready[owner]
        self._schedule_turns()

    def _advance(self, endpoint: Endpoint, now: float) -> int:
        """Deals with the endpoint's next delivery. Returns the steps that took, or 0 if it must wait."""
        if not endpoint.waiting:
            return 0
        delivery, owner = endpoint.waiting[0], endpoint.owner
        if now > delivery.expires + 2 * MAX_BACKOFF:
            outcome = AttemptResult(error="its turn did not come in time, as the receiver is slow or failing")
            self._end(endpoint, heappop(endpoint.waiting), "failed", outcome)
            return 1
        # The rest is kept for first requests, so that an owner's hanging endpoints do not stop its others.
        if endpoint.running and self.requests.held[owner] >= self.requests.limit // 2:
            return 0
        if not endpoint.may_start(delivery, now):
            return 0
        if self._journal.is_writing(delivery.id):
            # Journal first: if a crash lost the record of a member_added, no member_removed would follow.
            self._awaiting_journal[endpoint] = None
            return 0
        heappop(endpoint.waiting)
        delivery = endpoint.running[delivery.id] = replace(delivery, attempts=delivery.attempts + 1)
        self.requests.add(owner, 1)
        task = asyncio.create_task(self._attempt(endpoint, delivery))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return _STEPS_TO_START

    async def _attempt(self, endpoint: Endpoint, delivery: Delivery) -> None:
        self._delivery_log.report(delivery, "sending")
        try:
            outcome = await self._post(delivery)
        except Exception:  # noqa: BLE001  Whatever went wrong, the queue must move on.
            log.exception("webhook attempt crashed", app=delivery.app)
            outcome = AttemptResult(error="internal error")
        del endpoint.running[delivery.id]
        self.requests.add(endpoint.owner, -1)
        if outcome is None:
            self._end(
                endpoint, delivery, "abandoned", AttemptResult(error="the app no longer has this webhook")
            )
        elif outcome.delivered:
            endpoint.failures = 0
            self._end(endpoint, delivery, "delivered", outcome)
        else:
            self._attempt_failed(endpoint, delivery, outcome, monotonic())
        self._wake(endpoint)
        self._schedule_turns()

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
        log.occasionally("webhook will be retried", app=delivery.app, hook=_host(delivery), why=str(outcome))

    def _end(self, endpoint: Endpoint, delivery: Delivery, status: Status, outcome: AttemptResult) -> None:
        self._queues.grow(endpoint, -delivery.size)
        self._journal.set_delivery(endpoint.owner, delivery.id, None)
        self._delivery_log.close(delivery, status, outcome)
        if status != "delivered":
            log.occasionally(f"webhook {status}", app=delivery.app, hook=_host(delivery), why=str(outcome))


def _host(delivery: Delivery) -> str:
    """Some services put the secret in the path, so logs leave that out too."""
    return delivery.url.split("/", 3)[2]
