"""A sample in Prometheus's text format. What could not be read has no series; it is never zero."""

from functools import partial
from itertools import accumulate, chain

from keepwire.tools.console import tenant_metrics
from keepwire.tools.console.exposition import Exposition
from keepwire.tools.console.sampler import Sample
from keepwire.tools.console.watch import Watch
from keepwire.tools.console.workers import Json


def render(sample: Sample, console: Json, order: Json | None = None, watch: Watch | None = None) -> str:
    standings = watch.latest.values() if watch else ()
    tenants = chain(tenant_metrics.of_apps(sample.workers), tenant_metrics.of_accounts(standings))
    return "".join([_Families(sample, console, order, watch).text(), *tenants])


class _Families(Exposition):
    def __init__(self, sample: Sample, console: Json, order: Json | None, watch: Watch | None) -> None:
        super().__init__()
        self._add_keeper(sample.keeper)
        self._add_console(console)
        if order:
            self._add_order(order)
        if watch:
            self._add_operator_webhooks(watch)
        if memory := sample.memory:
            self.gauge("memory_limit_bytes", "The tightest limit", memory.total, source=memory.source)
            self.gauge("memory_headroom_bytes", "Room under that limit", memory.free, source=memory.source)
        for worker, answer in sample.workers.items():
            self.gauge("worker_up", "Whether the worker answered", "error" not in answer, worker=worker)
            if "error" not in answer:
                self._add_worker(answer, worker=worker)

    def _add_keeper(self, status: Json) -> None:
        self.gauge("keeper_up", "Whether the keeper answered", "error" not in status)
        for child in status.get("children", ()):
            self.count(
                "restarts", "Restarts after a crash or a hang", child["restarts"], process=child["name"]
            )

    def _add_console(self, status: Json) -> None:
        self.gauge("store_up", "Whether the tenant store can be used", status["store_error"] is None)
        self.count("store_failures", "Failed attempts to use the tenant store", status["store_failures"])
        self.count(
            "console_key_evictions", "Idempotency keys forgotten for lack of room", status["key_evictions"]
        )
        for cause, value in status["refusals"].items():
            self.count("console_refusals", "The console's failed requests, by cause", value, cause=cause)

    def _add_operator_webhooks(self, watch: Watch) -> None:
        if watch.operator and (undelivered := watch.undelivered) is not None:
            for status in ("pending", "failed"):
                self.gauge("operator_webhooks", "Those not delivered", undelivered[status], status=status)
            self.count(
                "operator_webhooks_left_out",
                "Those over an account's daily limit",
                watch.operator.queue.left_out,
            )

    def _add_order(self, order: Json) -> None:
        self.gauge("acme_attempts", "Orders begun since the last certificate", order["attempts"])
        if order["cause"]:
            self.gauge("acme_failing", "The last order failed, for this cause", 1, cause=order["cause"])
        if order["renew_at"]:
            self.gauge("acme_renewal_timestamp_seconds", "When renewal is due", order["renew_at"])
        for cause, value in order["refusals"].items():
            self.count("acme_refusals", "Connections to port 80 that were refused", value, cause=cause)

    def _add_certificates(self, stats: Json, labels: dict[str, str]) -> None:
        served = stats["certificates"]
        self.gauge("certificates", "How many are served", len(served), **labels)
        self.gauge(
            "certificate_refused",
            "Whether a changed file is not used",
            bool(stats["certificate_problem"]),
            **labels,
        )
        for file, (starts, expires) in {
            each["file"]: (each["starts"], each["expires"]) for each in served
        }.items():
            self.gauge(
                "certificate_expiry_timestamp_seconds", "When it expires", expires, **labels, file=file
            )
            self.gauge(
                "certificate_lifetime_seconds", "From start to expiry", expires - starts, **labels, file=file
            )

    def _add_worker(self, stats: Json, **labels: str) -> None:
        outbox = stats["outbox"]
        build = {"version": stats["version"], "send_path": stats["send_path"]}
        self.gauge("build_info", "The worker's release and send loop", 1, **labels, **build)
        for name, meaning, value in (
            ("ready", "Whether the worker should get traffic", stats["ready"]),
            ("shedding", "Whether the worker is shedding load", stats["shedding"] != "nothing"),
            ("loop_lag_seconds", "The event loop's worst delay in the last 10 s", stats["loop_lag"]),
            ("sockets", "Open sockets, HTTP included", stats["sockets"]),
            ("timers", "Pending timers", stats["timers"]),
            ("outboxes", "Connections with unsent bytes", outbox["count"]),
            ("outbox_bytes", "Unsent bytes in all outboxes", outbox["bytes"]),
            ("outbox_budget_bytes", "The bound on all outboxes together", outbox["budget"]),
            ("outbox_fill_p99_ratio", "The 99th percentile of outbox fill", outbox["p99"]),
        ):
            self.gauge(name, meaning, value, **labels)
        self._add_fill(outbox["fill"], labels)
        if "certificates" in stats:
            self._add_certificates(stats, labels)
        if "shares" in stats:  # A worker of 0.1.0 has none of these.
            self._add_budgets(stats, labels)
            for share in stats["shares"]:
                self._add_share(share, **labels, tenant=share["owner"])
        for name, value in stats["counters"].items():
            self.count(f"worker_{name}", f"The worker's {name.replace('_', ' ')}", value, **labels)
        for cause, value in stats["refusals"].items():
            self.count("worker_refusals", "The worker's refusals, by cause", value, **labels, cause=cause)

    def _add_fill(self, fill: Json, labels: dict[str, str]) -> None:
        add = partial(self.add, "histogram", "outbox_fill_ratio", "How full outboxes were found")
        count = sum(fill["counts"])
        buckets = zip(map(str, fill["bounds"]), accumulate(fill["counts"]), strict=False)
        for bound, below in (*buckets, ("+Inf", count)):
            add(below, labels | {"le": bound}, "_bucket")
        add(count, labels, "_count")
        add(fill["sum"], labels, "_sum")

    def _add_budgets(self, stats: Json, labels: dict[str, str]) -> None:
        self.gauge("memory_budget_bytes", "The worker's memory_budget", stats["memory_budget"], **labels)
        for part, budget in stats["budgets"].items():
            self.gauge(
                "budget_limit_bytes", "One part of memory_budget", budget["limit"], **labels, part=part
            )
            self.gauge("budget_used_bytes", "What is held in that part", budget["used"], **labels, part=part)

    def _add_share(self, share: Json, **labels: str) -> None:
        """A worker names only its heaviest tenants, which bounds these series."""
        self.count("tenant_busy_seconds", "The loop's time that it has used", share["seconds"], **labels)
        self.count(
            "tenant_wait_seconds", "How long its work has waited for a turn", share["waited"], **labels
        )
        self.gauge(
            "tenant_shedding", "Whether its work is being shed", share["shedding"] != "nothing", **labels
        )
        self.gauge("tenant_descriptors", "The descriptors that it holds", share["descriptors"], **labels)
        for part, size in share["memory"].items():
            self.gauge("tenant_memory_bytes", "What it holds of a budget", size, **labels, part=part)
