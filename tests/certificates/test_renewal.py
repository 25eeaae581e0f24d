"""Debian's Pebble has neither ARI nor rate limits, so a small stand-in plays the authority here."""

import asyncio
import fcntl
import json
import ssl
import threading
import time
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from keepwire.certificates import schedule
from keepwire.certificates.renewal import Renewal
from keepwire.certificates.state import OrderState
from keepwire.settings.server import Settings
from tests.support import tls
from tests.support.pebble import DOMAIN
from tests.support.waiting import eventually

DAY = 86400
NOW = int(time.time())


def day(number):
    return datetime.fromtimestamp(NOW + number * DAY, UTC)


class StandIn(BaseHTTPRequestHandler):
    def do_GET(self):
        url, window = self.server.url, self.server.window
        if self.path == "/dir":
            paths = ["newNonce", "newAccount", *(["renewalInfo"] if window else [])]
            self.answer(200, {name: f"{url}/{name}" for name in paths})
        else:
            self.answer(
                200, {"suggestedWindow": {"start": window[0].isoformat(), "end": window[1].isoformat()}}
            )

    def do_HEAD(self):
        self.answer(200, None)

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.posts += 1
        self.answer(429, {"type": "urn:ietf:params:acme:error:rateLimited", "detail": "too\nmany"})

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Replay-Nonce", "bm9uY2U")
        self.send_header("Retry-After", str(self.server.retry_after))
        self.end_headers()
        self.wfile.write(json.dumps(body).encode() if body else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def authority(tmp_path):
    files, context = tls.certificate(tmp_path), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(files["tls_cert"][0], files["tls_key"][0])
    with HTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.url = f"https://127.0.0.1:{server.server_port}"
        server.window, server.posts, server.retry_after = None, 0, 0
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def settings(authority, tmp_path):
    (tmp_path / "run").mkdir()
    return Settings(
        data_dir=tmp_path, domain=DOMAIN, acme_directory=f"{authority.url}/dir", acme_ca=tls.CA_FILE
    )


def install(settings, age):
    """A certificate for 90 days."""
    issued = tls.AUTHORITY.issue_cert(DOMAIN, not_before=day(-age), not_after=day(90 - age))
    (path := settings.certificates[0].certificate).parent.mkdir(exist_ok=True)
    origin = f"Ordered from {settings.acme_directory}\n".encode()
    path.write_bytes(origin + issued.private_key_and_cert_chain_pem.bytes())
    return path


def run(settings):
    Renewal(settings).run()
    return OrderState.read(settings.data_dir)


@pytest.mark.parametrize(
    ("window", "earliest", "latest"),
    [(None, 50, 50), ((20, 21), 20, 21), ((78, 79), 53, 53)],
    ids=["a third left", "as advised", "advice that is too late"],
)
def test_the_time_of_renewal(authority, settings, window, earliest, latest):
    install(settings, age=10)
    authority.window = window and tuple(map(day, window))
    assert earliest <= round((run(settings).renew_at - NOW) / DAY, 3) <= latest
    assert authority.posts == 0
    assert not schedule.is_due(settings)


def test_advice_to_renew_now_is_taken_and_a_rate_limit_is_waited_out(authority, settings):
    before = (path := install(settings, age=10)).read_bytes()
    authority.window, authority.retry_after = (day(-2), day(-1)), 2 * DAY
    state = run(settings)
    assert (authority.posts, state.cause) == (1, "rate_limit")
    assert state.problem.endswith("(too many)")
    assert state.next_check >= NOW + 2 * DAY
    assert path.read_bytes() == before


def test_the_back_off_doubles_up_to_a_bound_and_a_changed_setting_ends_it(settings):
    for expected in (120, 240, 480, 960, 1920, 3840, 7680, 14400, 14400):
        state = run(settings)
        assert 0.99 * expected <= state.next_check - state.checked_at <= 1.11 * expected
    assert not schedule.is_due(settings)
    changed = settings.model_copy(update={"acme_contact": "ops@keepwire.test"})
    assert schedule.is_due(changed)
    assert run(changed).attempts == 1


def test_an_authority_that_is_not_trusted_and_a_damaged_account_key_are_named(authority, settings):
    assert run(settings.model_copy(update={"acme_ca": None})).cause == "authority"
    (settings.data_dir / "tls/account.pem").write_text("damaged")
    state = run(settings)
    assert (state.cause, authority.posts) == ("files", 0)
    assert "account.pem is not an account key" in state.problem


async def test_nothing_is_ordered_without_the_lock(settings, monkeypatch):
    attempts, renewals, take = [], [], schedule._take

    async def renew(*_):
        renewals.append(True)

    monkeypatch.setattr(schedule, "_POLL", 0.01)
    monkeypatch.setattr(schedule, "_renew", renew)
    monkeypatch.setattr(schedule, "_take", lambda lock: attempts.append(lock) or take(lock))
    with (settings.data_dir / "run/acme.lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        task = asyncio.create_task(schedule.keep_renewed(settings))
        await eventually(lambda: len(attempts) > 2)
        assert not renewals
    await eventually(lambda: renewals)
    task.cancel()
