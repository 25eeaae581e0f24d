"""The worker's whole view of webhooks: facts from the hub go in, and signed requests come out."""

import resource
from collections.abc import Iterable, Iterator
from time import monotonic
from typing import Any

import msgspec

from keepwire.limits.budget import Budget, Portion
from keepwire.logs import log
from keepwire.settings.server import Settings
from keepwire.tenants.directory import Directory
from keepwire.tenants.policy import AppPolicy
from keepwire.webhooks.client import WebhookClient
from keepwire.webhooks.delivery_log import DeliveryLog
from keepwire.webhooks.hooks import hooks_of, wants
from keepwire.webhooks.journal import Journal
from keepwire.webhooks.misses import RecentMisses
from keepwire.webhooks.presence import Absences, key_of, parse_key
from keepwire.webhooks.queues import Queues
from keepwire.webhooks.records import Absent, Event, Lost, Misses, Queued, Record, Tally, Unsaved
from keepwire.webhooks.sender import Sender

__all__ = ["Record", "Webhooks"]

_RETRACTION_STEPS = 500  # In a tick. A retraction takes one, and one more for each of its app's webhooks.
_PAUSE_WAIT = 0.02
_CHANNEL_KINDS = ("channel_vacated", "channel_occupied")
_MEMBER_KINDS = ("member_removed", "member_added")


class Webhooks:
    def __init__(
        self, settings: Settings, directory: Directory, index: int, *, descriptors: int | None = None
    ) -> None:
        """`descriptors` are for requests and idle connections. Beyond them, an owner may have one request."""
        self._settings, self._directory = settings, directory
        descriptors = descriptors or _spare_descriptors()
        requests = descriptors * 3 // 4
        self.budget: Budget[str] = Budget(settings.memory.webhooks)
        self.queue_budget, self.unsaved_budget = Portion(self.budget, 0.58), Portion(self.budget, 0.2)
        self.absence_budget = Portion(self.budget, 0.2)
        self._delivery_log = DeliveryLog(
            directory.owner_of, Portion(self.budget, 0.02), lambda *copy: self._journal.set_given_up(*copy)
        )
        self._journal: Journal = Journal(
            settings.data_dir / f"webhooks-{index}.db",
            self.unsaved_budget,
            on_written=lambda: self._sender.journal_written(),
            on_lost=self._delivery_log.count_unjournaled,
        )
        client = WebhookClient(settings.webhook_networks, requests, descriptors - requests)
        if any(policy.settings.webhooks for policy in directory):
            client.load()
        queues = Queues(directory.owner_of, self.queue_budget)
        self._sender: Sender = Sender(directory, client, self._journal, self._delivery_log, queues, requests)
        self._absences = Absences(directory.owner_of, self.absence_budget)
        self._misses = RecentMisses()
        self._paused = True
        self.request_budget, self.lookup_budget = self._sender.requests, client.lookups

    def start(self, *, resumed: bool) -> None:
        """After an upgrade the state came by `restore`. Otherwise it is read from the journal."""
        if not resumed:
            announced, deliveries = self._journal.load()
            now = monotonic()
            self._absences.expect(announced, now + self._settings.webhook_return_window)
            for delivery in deliveries:
                self._sender.requeue(delivery, now)
        self.resume()

    def adopt_journal(self, index: int) -> None:
        """Takes on the deliveries of a worker that the server no longer has."""
        path = self._settings.data_dir / f"webhooks-{index}.db"
        for delivery in Journal(path, Budget(0), lambda: None, lambda _: None).load()[1]:
            self._journal.set_delivery(self._directory.owner_of(delivery.app), delivery.id, delivery)
            self._sender.requeue(delivery, monotonic())
        for file in path.parent.glob(f"{path.name}*"):
            file.unlink()

    def presence(self, policy: AppPolicy, channel: str, user_id: str | None, present: bool) -> None:
        """A user's first or last socket in a channel; or, without a user, the channel's."""
        kinds = _CHANNEL_KINDS if user_id is None else _MEMBER_KINDS
        if not any(wants(webhook, kind, channel) for webhook in policy.settings.webhooks for kind in kinds):
            return
        try:
            key, delay = key_of(policy.identity, channel, user_id), self._settings.webhook_leave_delay
        except UnicodeError:
            self._unencodable(policy)
            return
        if present:
            held_back = self._absences.returned(policy.identity, key)
        else:
            held_back = self._absences.left(policy.identity, key, monotonic() + delay)
            if not held_back:
                self._delivery_log.count(policy.identity, "undelayed")
        if not held_back:
            self._announce(key, present)

    def emit(self, policy: AppPolicy, event: dict[str, Any]) -> None:
        """Queues a finished event for each webhook that wants it."""
        try:
            name, channel = event["name"], event["channel"]
            hooks = [hook for hook in hooks_of(policy.settings) if wants(hook.settings, name, channel)]
            if not hooks or (name == "cache_miss" and self._missed_just_now(policy, channel)):
                return
            encoded = Event(name, channel, msgspec.json.encode(event).decode())
        except (KeyError, TypeError, ValueError, RecursionError):
            self._unencodable(policy)
            return
        for hook in hooks:
            self._sender.add(policy.identity, hook, encoded)

    def tick(self, now: float) -> None:
        steps = _RETRACTION_STEPS
        for keys in self._absences.overdue(now):
            steps -= sum(1 + self._announce(key, False) for key in keys)
            if steps <= 0:
                break
        self._misses.expire(now)
        self._journal.tick(now)
        self._sender.tick(now)

    def sweep(self) -> None:
        self._delivery_log.keep_only(self._directory.by_identity.keys())

    async def settle(self, timeout: float) -> None:
        """Starts no request until `resume`, and waits for those in flight, which a successor would repeat."""
        self._sender.stopped = True
        await self._sender.wait_for_requests(timeout)

    async def pause(self) -> None:
        """Leaves the journal to a successor. Whatever happens after this travels in `capture`."""
        self._paused = True
        await self.settle(_PAUSE_WAIT)
        await self._journal.hold()

    def resume(self) -> None:
        self._paused = self._sender.stopped = False
        self._journal.release()

    def capture(self) -> Iterator[tuple[str, Record]]:
        yield "webhook-absent", self._absences.capture()
        yield "webhook-misses", self._misses.capture()
        yield "webhook-unsaved", self._journal.changes.capture()
        yield from self._delivery_log.capture()
        yield from self._sender.capture()

    def restore(self, records: Iterable[Record]) -> None:
        queued = []
        for record in records:
            match record:
                case Queued():
                    queued.append(record)
                case Absent():
                    self._absences.restore(record)
                case Misses():
                    self._misses.restore(record, lambda key: self._directory.owner_of(parse_key(key)[0]))
                case Unsaved():
                    self._journal.changes.restore(record, self._directory.owner_of, monotonic())
                case Tally() | Lost():
                    self._delivery_log.restore(record)
        self._sender.restore(queued)

    async def close(self, timeout: float) -> None:
        """Delivers what it can. The rest, and those whose leave delay still runs, wait for the next start."""
        if not self._paused:
            self.resume()
            await self._sender.drain(timeout)
        await self._sender.close()
        await self._journal.close()

    def counters(self, app_id: str) -> dict[str, int]:
        """All only rise, except `pending`."""
        return self._delivery_log.counters(app_id) | {"pending": self._sender.pending(app_id)}

    def deliveries(self, app_id: str) -> list[dict[str, Any]]:
        """The fields of `records.Report` and `retryable`, newest first."""
        return self._delivery_log.reports(app_id)

    def retry(self, app_id: str, delivery_id: str) -> bool:
        """Sends a waiting or lost delivery next. False if it is in flight, delivered or forgotten.

        Raises Invalid if no webhook wants it.
        """
        return self._sender.retry(app_id, delivery_id)

    def retry_all(self, app_id: str) -> Iterator[bool]:
        return self._sender.retry_all(app_id)

    def _announce(self, key: str, present: bool) -> int:
        """Returns how many webhooks it had to consider."""
        app_id, channel, user_id = parse_key(key)
        self._journal.set_announced(self._directory.owner_of(app_id), key, present)
        if (policy := self._directory.by_identity.get(app_id)) is None:
            return 0
        if user_id is None:
            self.emit(policy, {"name": _CHANNEL_KINDS[present], "channel": channel})
        else:
            self.emit(policy, {"name": _MEMBER_KINDS[present], "channel": channel, "user_id": user_id})
        return len(policy.settings.webhooks)

    def _missed_just_now(self, policy: AppPolicy, channel: str) -> bool:
        return self._misses.is_repeat(policy.owner, key_of(policy.identity, channel, None), monotonic())

    def _unencodable(self, policy: AppPolicy) -> None:
        log.exception("webhook event could not be encoded", app=policy.identity)
        self._delivery_log.count(policy.identity, "dropped")


def _spare_descriptors() -> int:
    """Those that the listener keeps back from clients, less what files, the console and an upgrade need."""
    return min(256, max(48, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8)) - 32
