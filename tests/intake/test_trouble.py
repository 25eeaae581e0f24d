"""Refusals that need a fault or a long wait. The intake runs in a thread, so tests can arrange either."""

import http.client
import threading

import pytest

from keepwire.tools.intake import bodies, turns
from keepwire.tools.intake.backends import Backends
from keepwire.tools.intake.decoding import Decoding
from tests.intake import programs
from tests.intake.formats import PATHS
from tests.intake.rig import Client, app, intake_in_thread
from tests.support.waiting import PATIENCE, wait_until

every_path = pytest.mark.parametrize("path", PATHS, ids=lambda path: path.url)
pytestmark = pytest.mark.parametrize("way", ["direct", "proxy"])


@pytest.fixture(scope="module")
def addresses(mock, mock_backends, tmp_path_factory):
    config = {"apps": [app(id="5")], "intake": mock_backends}
    with (
        intake_in_thread(tmp_path_factory.mktemp("intake"), config) as (address, _),
        programs.nginx(address, mock.address) as (proxy, direct),
    ):
        yield {"direct": address, "proxy": proxy, "auth_request": direct}


@pytest.fixture
def client(addresses, way, store):
    return Client(None, "5", address=addresses[way])


def assert_retried(status, headers, cause, path):
    assert (status, headers["X-Keepwire-Cause"]) == (503, cause)
    assert 1 <= int(headers["Retry-After"]) <= (5 if path.url.startswith("/v1/") else 60)


@every_path
def test_a_body_that_stalls_gets_503_and_is_not_stored(client, store, path, monkeypatch):
    monkeypatch.setattr(bodies, "_PATIENCE", 0.05)
    body, connection = path.body("up"), http.client.HTTPConnection(client.address, timeout=PATIENCE)
    headers = {"Authorization": f"Bearer {client.token}", "Content-Length": len(body) + 1}
    connection.request("POST", path.url, body, path.headers | headers)
    with connection.getresponse() as answer:
        assert_retried(answer.status, answer.headers, "slow_body", path)
    connection.close()
    assert not store.seen


@every_path
def test_a_fault_of_our_own_gets_503_and_stays_private(client, path, monkeypatch):
    async def fail(*_):
        raise RuntimeError("hunter2")

    with monkeypatch.context() as patch:
        patch.setattr(Backends, "write", fail)
        answer = client.send(path, "up")
    assert_retried(answer.status, answer.headers, "internal", path)
    assert b"hunter2" not in answer.body
    assert client.send(path, "up").status == path.success


def test_without_the_list_of_tenants_an_unknown_token_gets_503(client, addresses, way):
    for address in (client.address, addresses["auth_request"]):
        for path in PATHS:
            answer = client.through(address).with_token("unknown").send(path, "up")
            assert_retried(answer.status, answer.headers, "store_down", path)


def test_writes_behind_a_long_decode_get_503_before_their_agents_give_up(client, monkeypatch):
    decoding, finish, records = threading.Event(), threading.Event(), Decoding._unpack

    def slowly(*arguments):
        decoding.set()
        finish.wait(PATIENCE)
        return records(*arguments)

    monkeypatch.setattr(Decoding, "_unpack", slowly)
    monkeypatch.setattr(turns, "_TIMEOUT", 0.02)
    answers = []
    threading.Thread(target=lambda: answers.append(client.send(PATHS[3], "slow"))).start()
    try:
        assert decoding.wait(PATIENCE)
        for path in PATHS:
            answer = client.send(path, "up")
            assert_retried(answer.status, answer.headers, "busy", path)
    finally:
        finish.set()
    assert wait_until(lambda: answers)[0].status == 200
    assert client.send(PATHS[0], "up").status == 204
