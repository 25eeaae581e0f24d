"""Every cause of refusal, met by each real agent: directly, and through both of nginx's sites.

What no healthy agent sends is made by a relay on the way, which also shows whether a batch comes again.
"""

import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from keepwire.tools.intake import bodies
from keepwire.tools.intake.access import Access
from keepwire.tools.intake.refusals import TABLE
from tests.intake import programs
from tests.intake.rig import Client, app, intake_in_thread
from tests.intake.stores import MockStore, call
from tests.support.waiting import PATIENCE, wait_until

pytestmark = pytest.mark.slow
LONG = 4 * PATIENCE
MAX_BODY = 64 * 1024

STATUSES = {  # For remote write, and for OTLP.
    "bad_token": (401, 401),
    "wrong_token": (403, 403),
    "app_disabled": (403, 403),
    "account_suspended": (403, 403),
    "plan_expired": (403, 403),
    "rate": (503, 429),
    "samples_per_day": (503, 429),
    "busy": (503, 503),
    "slow_body": (503, 503),
    "store_down": (503, 503),
    "backend_down": (503, 503),
    "internal": (503, 503),
    "too_large": (400, 413),
    "corrupt": (400, 400),
    "backend_rejected": (400, 400),
    "unsupported": (415, 415),
}
IDS = {cause: str(number) for number, cause in enumerate(STATUSES, 1)}
CASES = [
    (cause, way)
    for cause in STATUSES
    for way in ("direct", "proxy", "auth_request")
    if way != "auth_request" or cause not in ("busy", "slow_body", "corrupt")  # These need the body.
]


class FailingStore(MockStore):
    def answer(self, method, seen):
        account = seen.headers["AccountID"] or seen.path.split("/")[2].removesuffix(":0")
        return (400, "cannot parse it") if account == IDS["backend_rejected"] else (500, "trouble")


class Relay(ThreadingHTTPServer):
    """Passes /CAUSE/WAY/AGENT/path on, spoiled as the cause needs. It accepts a batch that comes again."""

    request_queue_size = 512

    def __init__(self, ways):
        super().__init__(("127.0.0.1", 0), _Relaying)
        self.ways = ways
        self.batches = defaultdict(Counter)  # Both by (cause, way, agent).
        self.answers = defaultdict(set)

    def client(self, cause, way, agent):
        token = {"wrong_token": f"read-{IDS[cause]}", "store_down": "unknown"}.get(cause)
        return Client(None, IDS[cause], token, f"127.0.0.1:{self.server_port}/{cause}/{way}/{agent}")

    def came_again(self, *lane):
        return any(times > 1 for times in list(self.batches[lane].values()))


class _Relaying(BaseHTTPRequestHandler):
    def do_POST(self):
        _, cause, way, agent, path = self.path.split("/", 4)
        relay, lane = self.server, (cause, way, agent)
        body = self.rfile.read(int(self.headers["Content-Length"]))
        relay.batches[lane][body] += 1
        status, headers, text = 200, {"Content-Length": "0"}, b""
        with suppress(ConnectionError):  # The test may be over.
            if relay.batches[lane][body] == 1:
                status, headers, text = call(relay.ways[way], "POST", f"/{path}", *self._spoiled(cause, body))
                relay.answers[lane].add((status, headers["X-Keepwire-Cause"]))
            self.send_response_only(status)
            for name, value in headers.items():
                self.send_header(name, "close" if name == "Connection" else value)
            self.end_headers()
            self.wfile.write(text)

    def _spoiled(self, cause, body):
        headers = {name.title(): value for name, value in self.headers.items()}
        body = {"corrupt": body[:-1], "too_large": body + bytes(MAX_BODY)}.get(cause, body)
        headers["Content-Length"] = len(body) + (cause == "slow_body")
        if cause == "bad_token":
            del headers["Authorization"]
        elif cause == "unsupported":
            headers["Content-Encoding"] = "br"
        return body, headers

    def log_message(self, *_):
        pass


def arrange_faults(patch, service):
    take_turn, read, patience = Access.take_turn, bodies.MemoryLease.read, bodies._PATIENCE

    async def faulty_turn(access, grant):
        assert grant.policy.settings.id != IDS["internal"]
        await take_turn(access, grant)

    async def impatient_read(holding, request, limit):
        stalls = holding._ledger is service._ledgers[IDS["slow_body"]]
        patch.setattr(bodies, "_PATIENCE", 0.05 if stalls else patience)
        return await read(holding, request, limit)

    patch.setattr(Access, "take_turn", faulty_turn)
    patch.setattr(bodies.MemoryLease, "read", impatient_read)
    service._ledgers[IDS["busy"]].requests["write"] = 1000


@pytest.fixture(scope="module")
def relay(tmp_path_factory):
    settings = {
        "app_disabled": {"enabled": False},
        "account_suspended": {"account": "suspended"},
        "plan_expired": {"account": "expired"},
        "rate": {"intake_rate": "1/h"},
        "samples_per_day": {"samples_per_day": 0},
    }
    with ExitStack() as stack:
        store, patch = stack.enter_context(FailingStore()), stack.enter_context(pytest.MonkeyPatch.context())
        urls = dict.fromkeys(("metrics_url", "metrics_read_url", "logs_url", "traces_url"), store.url)
        config = {
            "accounts": [
                {"name": "suspended", "suspended": True},
                {"name": "expired", "expires": "2020-01-31"},
            ],
            "apps": [app(id=IDS[cause], **settings.get(cause, {})) for cause in STATUSES],
            "intake": urls | {"metrics_cluster": True, "max_body_size": MAX_BODY},
        }
        address, service = stack.enter_context(intake_in_thread(tmp_path_factory.mktemp("intake"), config))
        arrange_faults(patch, service)
        Client(None, IDS["rate"], address=address).write()
        proxy, direct = stack.enter_context(programs.nginx(address, store.address))
        relay = stack.enter_context(Relay({"direct": address, "proxy": proxy, "auth_request": direct}))
        threading.Thread(target=relay.serve_forever, args=(0.02,), daemon=True).start()
        stack.callback(relay.shutdown)
        yield relay


@pytest.fixture(scope="module")
def agents(relay):
    """All three start together, since each spends its first seconds waiting."""
    with (
        programs.prometheus(*(relay.client(*case, "prometheus") for case in CASES)) as prometheus,
        programs.vmagent(*(relay.client(*case, "vmagent") for case in CASES)) as vmagent,
        ThreadPoolExecutor(3 * len(CASES)) as pool,
    ):
        exports = {
            (*case, signal): pool.submit(
                programs.export, relay.client(*case, signal), signal, "up", timeout=LONG, compression=None
            )
            for case in CASES
            for signal in ("metrics", "logs", "traces")
            if case[0] != "samples_per_day"  # It would wait out the minute that it is told to.
        }
        yield {"prometheus": prometheus, "vmagent": vmagent, "sdk": exports}


def test_no_cause_of_a_refused_write_is_missing_here():
    of_reads = {"bad_query", "query_range", "too_many_queries", "query_timeout"}
    like_samples = {"log_bytes_per_day", "trace_bytes_per_day"}
    assert {TABLE[cause] for cause in like_samples} == {TABLE["samples_per_day"]}
    assert TABLE.keys() - of_reads - like_samples - {"not_found", "bad_method"} == STATUSES.keys()


@pytest.mark.parametrize("signal", ["metrics", "logs", "traces"])
def test_the_sdk_sends_again_only_what_may_pass_within_seconds(relay, agents, signal):
    for cause, way in {lane[:2] for lane in agents["sdk"]}:
        lane, status = (cause, way, signal), STATUSES[cause][1]
        agents["sdk"][lane].result(LONG)
        assert relay.answers[lane] == {(status, cause)}, lane
        assert relay.came_again(*lane) == (status in (429, 503)), lane


def test_vmagent_keeps_a_batch_unless_its_content_is_at_fault(relay, agents):
    for place, (cause, way) in enumerate(CASES, 1):
        lane, status = (cause, way, "vmagent"), STATUSES[cause][0]
        dropped = "vmagent_remotewrite_packets_dropped_total", f'"{place}:secret-url"'
        wait_until(lambda: relay.came_again(*lane) or agents["vmagent"].figure(*dropped), LONG)  # noqa: B023
        assert relay.answers[lane] == {(status, cause)}, lane
        if status != 415:  # Old releases keep such a batch, and new ones drop it.
            assert relay.came_again(*lane) == (status != 400), lane


def test_prometheus_keeps_a_batch_that_is_refused_for_now(relay, agents):
    for place, (cause, way) in enumerate(CASES):
        lane, status = (cause, way, "prometheus"), STATUSES[cause][0]
        failed = "prometheus_remote_storage_samples_failed_total", f'"q{place}"'
        wait_until(lambda: relay.came_again(*lane) or agents["prometheus"].figure(*failed), LONG)  # noqa: B023
        assert relay.answers[lane] == {(status, cause)}, lane
        assert relay.came_again(*lane) == (status == 503), lane
