"""What tenants and back ends can make the intake hold. benchmarks/intake_memory.py measures the whole."""

import asyncio
import http.client
import socket
import ssl
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from keepwire.settings.intake import Intake
from keepwire.settings.values import MB
from keepwire.tools.intake import tracker, turns
from keepwire.tools.intake.formats import text
from tests.intake.formats import PATHS, bulk, json_line, many, series
from tests.intake.rig import Client, app, intake_in_thread
from tests.intake.stores import MockStore, exchange
from tests.support import tls
from tests.support.waiting import PATIENCE, eventually, wait_until

pytestmark = pytest.mark.slow
SMALL = {
    "max_body_size": MB,
    "max_decoded_size": 8 * MB,
    "max_request_items": 100_000,
    "max_connections": 500,
}
LINE = json_line("x" * 1000)


@pytest.fixture
def serve(stack, tmp_path, mock_backends, store):
    """With the least memory that is allowed. Gives the service, four accounts' apps, and a fifth's."""

    def serve(apps_each=1, limits=(), **settings):
        apps = [app(account=name, **dict(limits)) for name in "abcd" for _ in range(apps_each)] + [app()]
        intake = mock_backends | SMALL | {"decode_share": 1} | settings
        intake["max_memory"] = Intake(**intake).memory.least
        config = {"accounts": [{"name": name} for name in "abcd"], "apps": apps, "intake": intake}
        address, service = stack.enter_context(intake_in_thread(tmp_path, config))
        *heavy, fifth = (Client(None, each["id"], address=address) for each in apps)
        return service, heavy, fifth

    return serve


def test_a_bound_that_cannot_hold_is_refused_and_one_that_is_not_set_makes_room():
    with pytest.raises(
        ValueError, match=r"max_memory must be at least \d+MB, or else lower max_decoded_size"
    ):
        Intake(logs_url="http://127.0.0.1:1", max_memory="256MB")
    assert Intake(logs_url="http://127.0.0.1:1").memory.decodes == 4
    assert Intake(logs_url="http://127.0.0.1:1", max_decoded_size="1GB").memory.requests > 4096 * MB


def test_a_back_end_that_reads_nothing_keeps_neither_a_body_nor_a_connection(start, stack):
    stuck = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    port = stuck.getsockname()[1]
    server = start({"logs_url": f"http://127.0.0.1:{port}", "backend_timeout": 0.2}, {"one": {}})
    for _ in range(6):
        assert server["one"].post("/insert/jsonline", LINE * 10_000).cause == "backend_down"
    intake = psutil.Process(server.child_pid("intake"))
    # One may be the health check's.
    wait_until(lambda: sum(each.raddr[1:] == (port,) for each in intake.net_connections()) <= 1)
    assert server.ask_intake("stats")["held_bytes"] == 0


def test_four_accounts_behind_a_slow_back_end_leave_a_fifth_room_for_its_body(serve, store):
    service, heavy, fifth = serve(apps_each=12)
    store.open.clear()
    with ThreadPoolExecutor(len(heavy) + 1) as pool:
        try:
            held = []
            for each in heavy:  # In turn, so that the first account takes all that it may.
                held.append(pool.submit(each.post, "/insert/jsonline", LINE * 1000))
                wait_until(lambda: len(store.seen) + sum(done.done() for done in held) == len(held))
            assert {each.result().cause for each in held if each.done()} == {"busy"}
            assert service._memory.by_owner.used <= service._memory.by_owner.limit
            light = pool.submit(fifth.post, "/insert/jsonline", LINE * 100)
            wait_until(lambda: light.done() or store.seen[-1].headers["AccountID"] == fifth.id)
        finally:
            store.open.set()
    assert light.result().status == 200


def test_four_accounts_long_decodes_give_way_to_a_fifth(serve, monkeypatch):
    _, heavy, fifth = serve()
    begun, finish, real = set(), threading.Event(), text.series

    def endless(body, *rest):
        begun.add(body)
        yield from real(body, *rest)
        while not finish.wait(0.02):
            yield series("up", padding="x" * 600_000)

    monkeypatch.setattr(text, "series", endless)
    monkeypatch.setattr(turns, "_QUANTUM", 0.01)
    monkeypatch.setattr("keepwire.tools.intake.decoding._GROWTH", 10**6)
    with ThreadPoolExecutor(4) as pool:
        try:
            held = [pool.submit(each.send, PATHS[1], f"m{each.id}") for each in heavy]
            wait_until(lambda: len(begun) == 4)
            assert [fifth.send(path, "up").status for path in (PATHS[0], PATHS[3])] == [204, 200]
            assert not any(each.done() for each in held)
        finally:
            finish.set()
    assert [each.result().status for each in held] == [204] * 4


def test_four_accounts_series_leave_a_fifth_room_for_its_own(serve):
    service, heavy, fifth = serve()
    for each in heavy:
        start = 0
        while not (left_out := each.left_out(many("up", 10_000, start))):
            start += 10_000
        assert left_out.startswith("max_memory=")
        assert each.left_out(many("up", 100)) is None
    assert fifth.left_out(many("up", 2000)) is None
    assert service._ledgers.memory.used <= service._ledgers.memory.limit


@pytest.mark.parametrize("max_series", [0, 10**6], ids=["refused", "admitted"])
@pytest.mark.parametrize("name", ["up", "{:0250}", "😀{:0250}"], ids=["one name", "long names", "wide names"])
def test_series_take_no_more_memory_than_they_are_charged(serve, store, max_series, name):
    service, (one, *_), _ = serve(limits={"max_series": max_series})
    body = b"".join(series(name.format(n), n=n) for n in range(4000))
    one.write(series("first"))
    tracemalloc.start()
    one.write(body)
    snapshot = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/tools/intake/*")])
    tracemalloc.stop()
    charged = service._ledgers.memory.held["account:a"]
    assert charged / 5 < sum(trace.size for trace in snapshot.traces) < charged


def test_refused_names_are_remembered_up_to_a_size(serve, monkeypatch):
    monkeypatch.setattr(tracker, "_MOST_FOR_VERDICTS", MB)
    service, (one, *_), _ = serve(limits={"max_series": 0})
    for start in range(0, 5000, 1000):
        assert one.left_out(*(series(f"{n:0250}") for n in range(start, start + 1000))) == "max_series=1000"
    assert 0 < sum(len(name) for _, name in service._ledgers[one.id].series.verdicts.values()) < MB / 2


async def test_heads_without_a_token_share_a_bound_and_the_heaviest_gives_way(serve, open_socket):
    service, _, fifth = serve()
    sockets = [await open_socket(fifth) for _ in range(120)]
    for each in sockets:
        await each.write(b"GET /up HTTP/1.1\r\n" + (b"A: %s\r\n" % (b"a" * 30_000)) * 2)
    await eventually(lambda: service._stats()["without_token"]["refusals"].get("max_memory", 0) >= 20)
    assert (await asyncio.to_thread(fifth.send, PATHS[0], "up")).status == 204
    for each in sockets:
        each.abort()


def test_large_bodies_and_answers_pass_over_tls_on_both_sides(start, stack, tmp_path):
    """TLS transports treat the limits on their buffers in a way of their own."""
    store, context = MockStore(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    files = tls.certificate(tmp_path)
    context.load_cert_chain(*files["tls_cert"], *files["tls_key"])
    store.socket = context.wrap_socket(store.socket, server_side=True)
    stack.enter_context(store)
    intake = {"logs_url": f"https://{store.address}", "tls": True}
    one = start(intake, {"one": {}}, files, env={"SSL_CERT_FILE": str(tls.CA_FILE)})["one"]
    trust = ssl.create_default_context(cafile=tls.CA_FILE)
    connection = http.client.HTTPSConnection(one.address, timeout=PATIENCE, context=trust)
    stack.callback(connection.close)
    for count in (1, 30_000, 1):
        answer = exchange(
            connection, "POST", "/_bulk", bulk("x") * count, {"Authorization": f"Bearer {one.token}"}
        )
        assert (answer.status, len(answer.json()["items"])) == (200, count)
    assert len(store.stored["logs", one.place]) == 30_002
