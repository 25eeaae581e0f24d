"""Neither strangers nor one tenant can use up the console's connections, memory or threads."""

import asyncio
import threading
from contextlib import suppress
from types import SimpleNamespace

import pytest

from keepwire.tools.console import connections
from tests.console.support import ok
from tests.support.server import ADMIN_TOKEN
from tests.support.waiting import PATIENCE, eventually

pytestmark = pytest.mark.slow

UP = b"GET /up HTTP/1.1\r\nHost: a\r\n\r\n"
HALF_SENT = {
    "nothing": b"",
    "a head": UP[:-2],
    "a second head": UP + UP[:-2],
    "a body": b"POST /api/v1/session HTTP/1.1\r\nContent-Length: 100\r\n\r\n{",
}


def get(path, token, more=""):
    return f"GET /api/v1/{path} HTTP/1.1\r\nAuthorization: Bearer {token}\r\n{more}\r\n".encode()


@pytest.fixture
def send(console, open_socket):
    async def send(data, to=console.address, **options):
        socket = await open_socket(SimpleNamespace(address=to), **options)
        await socket.write(data)
        return socket

    return send


async def closed(socket):
    with suppress(ConnectionError):
        await socket.read_to_end()


async def test_metrics_are_served_beside_more_half_sent_requests_than_there_is_room_for(serve, send):
    server = serve()
    for number in range(connections.MAX_CONNECTIONS + 200):
        await send(list(HALF_SENT.values())[number % 4], server.console_address)
    assert 'cause="max_connections"' in await asyncio.to_thread(server.console_get, "/metrics")
    assert "Traceback" not in server.logs


@pytest.mark.parametrize("sent", HALF_SENT)
async def test_a_request_that_is_left_half_sent_is_closed(console, send, monkeypatch, sent):
    monkeypatch.setattr(connections, "PATIENCE", 0.2)
    await closed(await send(HALF_SENT[sent]))
    assert console.services.refusals["timeout"] == (sent != "nothing")


@pytest.mark.parametrize(
    ("start", "more", "cause"),
    [
        (b"GET /", b"a", "head_too_large"),
        (b"GET /up HTTP/1.1\r\nA: ", b"a", "head_too_large"),
        (b"GET /up HTTP/1.1\r\n", b"A: a\r\n", "head_too_large"),
        (b"POST /up HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nA: ", b"a", "head_too_large"),
        (b"", UP, "pipelining"),
    ],
)
async def test_what_never_ends_is_cut_off(console, send, start, more, cause):
    socket = await send(start)
    with pytest.raises(ConnectionError):
        for _ in range(200):
            await socket.write(more * (100_000 // len(more)))
    assert console.services.refusals[cause] == 1


async def test_a_large_head_is_told_why_and_ordinary_ones_do_not_add_up(send):
    padded = get("session", ADMIN_TOKEN, f"A: {'a' * 20_000}\r\n")
    socket = await send(b"")
    assert [answer.status for answer in await socket.pipeline([padded] * 5)] == [200] * 5
    await socket.write(UP[:-2] + b"A: " + b"a" * connections.MAX_HEAD)
    assert (await socket.response()).status == 431


async def test_a_malformed_request_is_counted_and_not_logged(console, send, caplog):
    assert (await (await send(b"\0\r\n\r\n")).response()).status == 400
    assert console.services.refusals == {"bad_http": 1} and not caplog.records


async def test_a_strangers_large_body_is_refused_before_it_is_sent(send):
    socket = await send(b"POST /api/v1/apps HTTP/1.1\r\nContent-Length: 1000000\r\n\r\n")
    assert (await socket.response()).status == 401


@pytest.fixture
def hold(monkeypatch):
    """`hold(owner, method, when)` makes such calls wait for the test's end, and lists those that began."""
    over = threading.Event()

    def hold(owner, method, when):
        original, held = getattr(owner, method), []

        def waiting(*arguments):
            if when(*arguments):
                held.append(arguments)
                over.wait(PATIENCE)
            return original(*arguments)

        monkeypatch.setattr(owner, method, waiting)
        return held

    yield hold
    over.set()


async def test_one_tenants_slow_requests_leave_threads_for_the_others(console, operator, send, hold):
    busy, quiet = console.tenant("busy"), console.tenant("quiet")
    token = ok(busy.post("tokens", json={"name": "script"}))["token"]
    held = hold(console.services.registry, "apps", lambda account: account == "busy")
    for _ in range(100):
        await send(get("apps", token))
    await eventually(lambda: console.services.refusals["busy"] == 100 - 64 and len(held) == 4)
    assert ok(quiet.get("apps")) == ok(operator.get("apps")) == []


async def test_a_flood_of_wrong_tokens_does_not_delay_those_who_are_known(console, send, hold):
    tenant = console.tenant("acme")
    held = hold(console.services.credentials, "find", lambda _, secret: secret.startswith("wrong"))
    for number in range(100):
        await send(get("apps", f"wrong{number}"))
    await eventually(lambda: console.services.refusals["busy"] == 100 - 64)
    console.services.authenticator.forget()
    assert ok(tenant.get("apps")) == [] and len(held) == 1


async def test_a_request_in_progress_outlasts_the_deadline_and_the_crowd(console, send, monkeypatch):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 3)
    monkeypatch.setattr(connections, "PATIENCE", 0.3)
    began, finish = threading.Event(), threading.Event()
    monkeypatch.setattr(
        console.services.registry, "apps", lambda _: (began.set(), finish.wait(PATIENCE), [])[2]
    )
    served = await send(get("apps", ADMIN_TOKEN))
    await eventually(began.is_set)
    for socket in [await send(HALF_SENT["a head"]) for _ in range(6)]:
        await closed(socket)
    finish.set()
    assert (await served.response()).status == 200


async def test_answers_that_are_not_read_use_up_their_tenants_turns(console, send, monkeypatch):
    tenant, made = console.tenant("acme"), []
    app, token = ok(tenant.post("apps", json={})), ok(tenant.post("tokens", json={"name": "script"}))["token"]

    async def large(_):
        made.append(1)
        return {"channels": "a" * 20_000_000}

    monkeypatch.setattr(console.services.workers, "ask_one", large)
    sockets = [await send(get(f"apps/{app['id']}/channels", token), receive_buffer=4096) for _ in range(65)]
    await eventually(lambda: console.services.refusals["busy"] == 1 and len(made) == 4)
    monkeypatch.undo()
    monkeypatch.setattr(console.services.workers, "ask_one", lambda _: asyncio.sleep(0, {}))
    for socket in sockets:
        socket.reset()
    await eventually(lambda: tenant.get("apps").is_success)
