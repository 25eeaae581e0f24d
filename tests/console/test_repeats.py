"""Idempotency-Key, and the other ways in which HTTP clients send a write."""

import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import date, timedelta

import pytest

from keepwire.tenants import idempotency
from keepwire.tenants.errors import Conflict, StoreDown
from tests.console.support import PASSWORD, Console, ok, refusal
from tests.support.postgres import database_url, postgres  # noqa: F401
from tests.support.server import ADMIN_TOKEN
from tests.support.services import require

pytestmark = pytest.mark.slow

START = date(2999, 1, 1)


def key(text="payment-1"):
    return {"Idempotency-Key": text}


def renew(client, days=30, **options):
    return client.post("accounts/acme/renew", json={"days": days}, **{"headers": key()} | options)


def days_added(client):
    return date.fromisoformat(ok(client.get("accounts/acme"))["expires"]) - START


@pytest.fixture
def operator(console):
    ok(console.operator.post("accounts", json={"name": "acme", "expires": str(START)}))
    return console.operator


@pytest.mark.parametrize("store", ["sqlite", "postgresql"])
def test_repeats_at_the_same_moment_on_two_consoles_renew_once(tmp_path, request, store):
    database = request.getfixturevalue("database_url") if store == "postgresql" else None
    with Console(tmp_path, database=database) as one, Console(tmp_path, database=database) as two:
        ok(one.operator.post("accounts", json={"name": "acme", "expires": str(START)}))
        with ThreadPoolExecutor(6) as threads:
            answers = list(threads.map(renew, [console.client(ADMIN_TOKEN) for console in (one, two) * 3]))
        assert len({answer.text for answer in answers}) == 1
        assert ["Idempotent-Replayed" in answer.headers for answer in answers].count(False) == 1
        assert days_added(two.operator) == timedelta(30)


def test_a_key_is_for_one_request_of_one_owner_and_a_refusal_leaves_it_free(console, operator):
    assert refusal(renew(operator, days=0)) == (422, "invalid")
    ok(renew(operator))
    assert refusal(renew(operator, days=60)) == (422, "key_reused")
    assert refusal(renew(operator, headers=key("x" * 256))) == (422, "invalid")
    assert refusal(renew(console.client())) == (401, "unauthenticated")
    assert ok(console.tenant("other").post("apps", json={}, headers=key()))["account"] == "other"
    assert days_added(operator) == timedelta(30)


def test_every_write_takes_it_and_the_store_learns_no_secret(console, operator, tmp_path):
    writes = [
        ("PUT", "accounts/acme/password", {"password": PASSWORD}),
        ("POST", "apps", {"id": "1"}),
        ("POST", "apps/1/rotate", None),
        ("POST", "apps/1/tokens", None),
        ("POST", "accounts/acme/invitation", None),
        ("POST", "tokens", {"name": "script"}),
        ("DELETE", "apps/1", None),
    ]
    secrets = []
    for method, path, body in writes:
        first, again = (operator.request(method, path, json=body, headers=key(path)) for _ in range(2))
        assert (again.status_code, ok(again)) == (first.status_code, ok(first))
        secrets += [value for value in (ok(first) or {}).values() if str(value).startswith("kw")]
    assert len(ok(operator.get("actions"))) == len(writes) + 1
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("tenants.db*"))
    assert len(secrets) >= 3 and not [secret for secret in (*secrets, PASSWORD) if secret.encode() in stored]

    for path, operations in ok(operator.get("openapi.json"))["paths"].items():
        for method, spec in operations.items():
            names = [each["name"] for each in spec.get("parameters", ())]
            assert ("Idempotency-Key" in names) == (method != "get" and "security" in spec), path


@pytest.mark.parametrize(("days", "repeat"), [(30, (409, "answer_lost")), (0, (422, "invalid"))])
def test_after_a_console_died_a_request_runs_again_only_if_it_had_no_effect(
    console, operator, monkeypatch, days, repeat
):
    def die(*_):
        raise StoreDown("gone")

    with monkeypatch.context() as patch:
        patch.setattr(console.services.idempotency_keys, "finish", die)
        renew(operator, days)
    monkeypatch.setattr(idempotency, "ABANDONED_AFTER", 0)
    assert refusal(renew(operator, days)) == repeat
    assert days_added(operator) == timedelta(days)


def test_a_request_that_was_taken_for_dead_cannot_make_its_change_later(console, operator, monkeypatch):
    keys = console.services.idempotency_keys
    slow = keys.claim("key", "", "request")
    monkeypatch.setattr(idempotency, "ABANDONED_AFTER", 0)
    assert isinstance(keys.claim("key", "", "request"), idempotency.Claim)
    claimed = idempotency.current_claim.set(slow)
    with pytest.raises(Conflict, match="a repeat of it has taken its place"):
        console.services.registry.renew_account("acme", days=30, actor="test")
    idempotency.current_claim.reset(claimed)
    assert days_added(operator) == timedelta(0)


def test_a_tenant_with_too_many_keys_loses_only_its_own(console, operator, monkeypatch):
    monkeypatch.setattr(idempotency, "_MOST_BYTES", 5000)
    ok(renew(operator))
    tenant = console.tenant("busy")
    for number in range(6):
        ok(tenant.post("apps", json={}, headers=key(str(number))))
    assert console.services.idempotency_keys.evictions >= 3
    assert "Idempotent-Replayed" in tenant.post("apps", json={}, headers=key("5")).headers
    assert "Idempotent-Replayed" in renew(operator).headers


def test_a_chunked_body_is_taken_within_the_same_limit(operator):
    def post(padding):
        chunks = [b'{"days": ', *[b" " * 4096] * padding, b"1}"]
        return operator.post(
            "accounts/acme/renew", content=iter(chunks), headers={"Content-Type": "application/json"}
        )

    ok(post(100))
    assert refusal(post(257)) == (413, "too_large")
    assert days_added(operator) == timedelta(1)


def test_an_offer_of_http_2_is_passed_over_and_the_connection_goes_on(console, operator):
    lines = ["POST /api/v1/accounts/acme/renew HTTP/1.1", "Host: x", f"Authorization: Bearer {ADMIN_TOKEN}"]
    lines += ["Content-Type: application/json", "Content-Length: 11", "Upgrade: h2c", "Connection: Upgrade%s"]
    request = "\r\n".join([*lines, "", '{"days": 1}'])
    host, port = console.address.split(":")
    with socket.create_connection((host, int(port))) as sock:
        sock.sendall((request % "" + request % ", close").encode())
        assert sock.makefile("rb").read().count(b"HTTP/1.1 200") == 2
    assert days_added(operator) == timedelta(2)


JAVA = """
import java.net.http.*;
class Renew {
  public static void main(String[] args) throws Exception {
    var json = HttpRequest.BodyPublishers.ofString("{\\"days\\": 1}");
    for (var body : java.util.List.of(json, HttpRequest.BodyPublishers.fromPublisher(json))) {
      var request = HttpRequest.newBuilder(java.net.URI.create(args[0])).POST(body)
          .headers("Authorization", "Bearer " + args[1], "Content-Type", "application/json").build();
      var answer = HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.discarding());
      System.out.println(answer.statusCode());
    }
  }
}
"""


def test_javas_own_client_can_write_with_a_length_and_in_chunks(operator, tmp_path):
    (tmp_path / "Renew.java").write_text(JAVA)
    command = [
        require("java"),
        tmp_path / "Renew.java",
        f"{operator.base_url}accounts/acme/renew",
        ADMIN_TOKEN,
    ]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.split() == [
        "200",
        "200",
    ]
