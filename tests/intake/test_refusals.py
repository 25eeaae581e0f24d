"""Every cause on every write path: directly, through nginx as a proxy, and through its auth_request."""

import gzip
import http.client
import secrets
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from tests.intake import programs
from tests.intake.formats import (
    PATHS,
    PROTOBUF,
    REMOTE_WRITE,
    field,
    gauge,
    many,
    otlp_metrics,
    series,
    snappy,
    varint,
    zstd,
)
from tests.intake.rig import IntakeServer
from tests.intake.stores import call, exchange
from tests.support.services import free_port
from tests.support.waiting import PATIENCE, wait_until

KB = 1024
LIMITS = {"max_body_size": 256 * KB, "max_decoded_size": 1024 * KB, "max_request_items": 1000}
ACCOUNTS = [
    {"name": "expired", "expires": "2020-01-31"},
    {"name": "in grace", "expires": str(datetime.now(UTC).date() - timedelta(1))},
    {"name": "suspended", "suspended": True},
]
# With auth_request keepwire never sees a body.
every_way_of_a_body = pytest.mark.parametrize("way", ["direct", "proxy"])
every_path = pytest.mark.parametrize("path", PATHS, ids=lambda path: path.url)


@pytest.fixture(scope="module")
def server(mock_backends):
    apps = {account["name"]: {"account": account["name"]} for account in ACCOUNTS}
    apps |= {name: {} for name in ("plain", "oversize", "bomber", "corrupt", "stranded", "greedy", "noisy")}
    apps |= {"disabled": {"enabled": False}, "hasty": {"intake_rate": "1/h"}}
    intake = mock_backends | LIMITS | {"max_app_requests": 20}
    with IntakeServer(intake, apps, {"accounts": ACCOUNTS}, console=False) as server:
        server["hasty"].write()
        yield server
        assert "a request failed" not in server.logs


@pytest.fixture(scope="module")
def addresses(server, mock):
    with programs.nginx(server.intake_address, mock.address) as (proxy, direct):
        yield {"direct": server.intake_address, "proxy": proxy, "auth_request": direct}


@pytest.fixture(params=["direct", "proxy", "auth_request"])
def way(request):
    return request.param


@pytest.fixture
def client(server, addresses, way, store):
    return lambda name: server[name].through(addresses[way])


def outcome(answer):
    return answer.status, answer.cause, answer.headers["Retry-After"] and int(answer.headers["Retry-After"])


def is_remote_write(path):
    return path.url == "/api/v1/write"


@every_path
@pytest.mark.parametrize("name", ["plain", "in grace"])
def test_a_tenant_in_good_standing_reaches_its_own_place_only(client, store, path, name):
    app = client(name)
    before = len(store.stored[path.signal, app.place])
    url = f"{path.url}?debug=1&extra_label=kw_tenant=1"
    answer = app.post(
        url, path.body("up"), path.headers | {"AccountID": "1", "ProjectID": "1", "VL-Debug": "1"}
    )
    assert answer.status == path.success
    assert len(store.stored[path.signal, app.place]) == before + 1


@every_path
def test_a_bad_token_gets_401(client, path):
    answer = client("plain").with_token("wrong").send(path, "up")
    assert outcome(answer) == (401, "bad_token", 60)
    assert answer.headers["WWW-Authenticate"].startswith("Basic ")


@pytest.mark.parametrize("header", ["", "Bearer", "Basic !!!", "Basic é", "Digest x", "Bearer ÿ"])
def test_missing_or_malformed_credentials_get_401(server, header):
    assert call(server.intake_address, "POST", "/api/v1/write", b"", {"Authorization": header}).status == 401


@every_path
@pytest.mark.parametrize(
    ("name", "cause", "reason"),
    [
        ("expired", "plan_expired", b"expired on 2020-01-31"),
        ("suspended", "account_suspended", b"suspended"),
        ("disabled", "app_disabled", b"disabled"),
    ],
)
def test_a_tenant_out_of_standing_gets_403_with_the_reason(client, store, path, name, cause, reason):
    answer = client(name).send(path, "up")
    assert outcome(answer) == (403, cause, 60)
    assert reason in answer.body
    assert not store.seen


@every_path
def test_a_read_token_cannot_write(client, path):
    app = client("plain")
    assert outcome(app.with_token(f"read-{app.id}").send(path, "up")) == (403, "wrong_token", 60)


@every_path
def test_the_rate_is_refused_with_the_status_that_each_agent_retries(client, path):
    expected = (503, "rate", 60) if path.url.startswith("/api/") else (429, "rate", 5)
    assert outcome(client("hasty").send(path, "up")) == expected


@every_path
@pytest.mark.parametrize("chunked", [False, True])
def test_an_oversize_body_gets_a_status_that_is_not_retried(client, way, path, chunked):
    if chunked and way == "auth_request":  # Only nginx's own limit of 16 MB can stop this one.
        body = iter([b"x" * 1024 * KB] * 17)
    else:
        body = iter([b"x" * 300 * KB]) if chunked else b"x" * 300 * KB
    answer = client("oversize").post(path.url, body, path.headers)
    assert outcome(answer) == (400 if is_remote_write(path) else 413, "too_large", None)


@every_path
def test_a_corrupt_body_gets_400(client, way, path):
    answer = client("corrupt").post(path.url, b"\x0a\xff\xff\xff not what it claims", path.headers)
    assert outcome(answer) == (400, "backend_rejected" if way == "auth_request" else "corrupt", None)


@every_path
def test_a_format_that_we_cannot_read_gets_415(client, path, way):
    unreadable = [{"Content-Encoding": "br"}]
    if is_remote_write(path):
        unreadable += [
            {"Content-Type": "application/x-protobuf;proto=io.prometheus.write.v2.Request"},
            {"X-Prometheus-Remote-Write-Version": "2.0.0"},
        ]
    elif path.url.startswith("/v1/") and way == "auth_request":
        unreadable += [{"Content-Type": "application/json"}]
    for headers in unreadable:
        answer = client("plain").post(path.url, path.body("up"), path.headers | headers)
        assert outcome(answer) == (415, "unsupported", None)


@every_path
@pytest.mark.parametrize("status", [307, 401, 402, 403, 429, 500, 503])
def test_a_failing_back_end_gets_503_and_stays_private(client, store, path, status):
    store.failure = status, f"trouble at {store.address}"
    answer = client("stranded").send(path, "up")
    assert outcome(answer)[:2] == (503, "backend_down")
    assert 1 <= outcome(answer)[2] <= (5 if path.url.startswith("/v1/") else 60)
    assert store.address.encode() not in answer.body


@every_path
def test_a_back_ends_400_is_passed_on_unless_it_is_about_our_address(server, store, path):
    store.failure = 400, 'remoteAddr: "10.1.2.3:4"; requestURI: /insert/7; cannot parse it'
    answer = server["plain"].send(path, "up")
    assert outcome(answer) == (400, "backend_rejected", None)
    assert answer.body.rstrip().endswith(b"says: cannot parse it")
    store.failure = 400, 'unsupported path requested: "/wrong"'
    assert outcome(server["plain"].send(path, "up"))[:2] == (503, "backend_down")


@pytest.mark.parametrize("quoted", ['"auth error: no such user"', "[unsupported path]"])
def test_a_back_end_that_quotes_the_body_is_not_taken_to_be_down(server, store, quoted):
    store.failure = 400, f'remoteAddr: "10.1.2.3:4"; requestURI: /insert/jsonline; cannot parse {quoted}'
    assert outcome(server["plain"].send(PATHS[3], "up")) == (400, "backend_rejected", None)


@every_path
@every_way_of_a_body
@pytest.mark.parametrize("encoding", ["zstd", "gzip", "snappy"])
def test_a_compression_bomb_is_refused(client, path, encoding):
    zeros = bytes(2048 * KB)
    bomb = {"zstd": zstd(zeros), "gzip": gzip.compress(zeros), "snappy": varint(2**32 - 1) + b"\0"}[encoding]
    answer = client("bomber").post(path.url, bomb, path.headers | {"Content-Encoding": encoding})
    if is_remote_write(path):
        assert outcome(answer)[:2] == ((415, "unsupported") if encoding == "gzip" else (400, "too_large"))
    else:
        assert outcome(answer)[:2] == (413, "too_large")


def test_a_small_body_cannot_grow_beyond_its_share_of_memory(server, store):
    wide = {f"l{n}": secrets.token_urlsafe(3000) for n in range(20)}  # Too far apart for snappy to match.
    body = otlp_metrics(*[gauge("up")] * 50, **wide)
    assert len(body) < 100 * KB
    assert outcome(server["bomber"].post("/v1/metrics", body, PROTOBUF)) == (413, "too_large", None)
    assert not store.seen


@pytest.mark.parametrize(("encoding", "pack"), [("zstd", zstd), ("gzip", gzip.compress), ("snappy", snappy)])
def test_a_body_that_is_cut_short_is_corrupt(server, encoding, pack):
    body = pack(b"".join(b"up %d\n" % n for n in range(500)))[:-5]
    answer = server["corrupt"].post("/api/v1/import/prometheus", body, {"Content-Encoding": encoding})
    assert outcome(answer) == (400, "corrupt", None)


def test_too_many_items_in_a_request_are_refused(server):
    app = server["corrupt"]
    assert outcome(app.write(many("up", 1001))) == (400, "too_large", None)
    for url, body in {
        "/api/v1/import/prometheus": b"up 1\n" * 1001,
        "/insert/jsonline": b"{}\n" * 1001,
        "/v1/logs": field(1, field(2, field(2, b"") * 1001)),
        "/v1/traces": field(1, b"") * 100_000,
        "/v1/metrics": field(1, field(2, field(2, field(1, b"up") + field(5, field(1, b"") * 1001)))),
    }.items():
        assert outcome(app.post(url, body, PROTOBUF)) == (413, "too_large", None), url


def test_a_refused_body_is_read_counted_and_keeps_its_connection(server):
    app, connection = server["expired"], http.client.HTTPConnection(server.intake_address, timeout=PATIENCE)
    before, ports = app.report()["refused_bytes"].get("plan_expired", 0), set()
    for _ in range(2):
        headers = {"Authorization": f"Bearer {app.token}"}
        assert exchange(connection, "POST", "/api/v1/write", bytes(900 * KB), headers).status == 403
        ports.add(connection.sock.getsockname())
    connection.close()
    assert len(ports) == 1
    assert app.report()["refused_bytes"]["plan_expired"] == before + 1800 * KB


@pytest.mark.slow
def test_an_agent_that_retries_flat_out_is_made_to_wait(server):
    app = server["noisy"]

    def seconds_to_be_refused():
        start = time.monotonic()
        assert app.post("/api/v1/write", b"corrupt").status == 400
        return time.monotonic() - start

    assert any(seconds_to_be_refused() >= 0.99 for _ in range(1000))
    assert app.write(series("up")).status == 204


def test_heartbeat_says_402_once_the_plan_has_expired(server):
    assert server["plain"].get("/heartbeat").status == 200
    assert server["plain"].with_token("wrong").get("/heartbeat").status == 401
    assert server["suspended"].get("/heartbeat").status == 403
    expired, in_grace = server["expired"].get("/heartbeat"), server["in grace"].get("/heartbeat")
    assert (expired.status, in_grace.status) == (402, 402)
    assert (
        expired.body == b"this app's plan expired on 2020-01-31; telemetry is refused until it is renewed\n"
    )
    assert b"still taken until" in in_grace.body


def test_validate_token_answers_only_what_auth_request_understands(server):
    answers = {name: server[name].get("/validate-token") for name in ("plain", "expired", "hasty")}
    assert [answer.status for answer in answers.values()] == [204, 403, 403]
    assert answers["plain"].headers["X-Keepwire-Account"] == server["plain"].id
    assert answers["hasty"].headers["X-Keepwire-Status"] == "503"
    assert server["plain"].with_token("wrong").get("/validate-token").status == 401


@every_way_of_a_body
def test_one_apps_backlog_cannot_take_all_the_requests(client, store):
    greedy = client("greedy")
    store.open.clear()
    with ThreadPoolExecutor(21) as pool:
        held = [pool.submit(greedy.write, series("up")) for _ in range(20)]
        wait_until(lambda: len(store.seen) == 20)
        for path in PATHS:
            assert outcome(greedy.send(path, "up"))[:2] == (503, "busy")
        held.append(pool.submit(client("plain").write, series("up")))
        wait_until(lambda: len(store.seen) == 21)
        store.open.set()
    assert {each.result().status for each in held} == {204}


def test_one_apps_unfinished_bodies_cannot_take_all_the_memory(server, store, stack):
    greedy, port = server["greedy"], int(server.intake_address.split(":")[1])
    head = f"POST /v1/logs HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {greedy.token}\r\n"
    for _ in range(2):
        sock = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        sock.sendall(f"{head}Content-Length: {256 * KB}\r\n\r\n".encode() + bytes(256 * KB - 1))
    wait_until(lambda: server.ask_intake("stats")["held_bytes"] == 512 * KB - 2)
    assert outcome(greedy.write(series("up")))[:2] == (503, "busy")
    assert server["plain"].write(series("up")).status == 204
    stack.close()
    wait_until(lambda: server.ask_intake("stats")["held_bytes"] == 0)


def test_a_malformed_request_leaves_no_token_in_the_log(server):
    with socket.create_connection(("127.0.0.1", int(server.intake_address.split(":")[1]))) as sock:
        sock.sendall(b"POST /api/v1/write HTTP/1.1\r\nAuthorization: Bearer hunter2\x00\r\n\r\n")
        assert b" 400 " in sock.recv(100)
    assert server.ask_intake("stats")["without_token"]["refusals"]["bad_http"] == 1
    assert "hunter2" not in server.logs


@pytest.mark.slow
def test_other_settings_change_the_rates_status_the_grace_and_the_connections(start, mock, stack):
    dead = f"http://127.0.0.1:{free_port()}"
    intake = {
        "metrics_url": dead,
        "logs_url": mock.url,
        "rate_status": 429,
        "grace": 0,
        "max_connections": 10,
    }
    apps = {"hasty": {"intake_rate": "1/min"}, "in grace": {"account": "in grace"}, "plain": {}}
    server = start(intake | {"backend_timeout": 1}, apps, {"accounts": ACCOUNTS})
    assert outcome(server["hasty"].write(series("up")))[:2] == (503, "backend_down")
    assert {server["hasty"].send(path, "up").status for path in PATHS[:-1]} == {429}
    assert outcome(server["in grace"].write()) == (403, "plan_expired", 60)
    assert outcome(server["plain"].send(PATHS[-1], "up")) == (404, "not_found", None)

    mock.open.clear()
    stack.callback(mock.open.set)
    for _ in range(30):  # Connections that never say whose they are give way to a tenant's.
        stack.enter_context(socket.create_connection(("127.0.0.1", int(server.intake_address.split(":")[1]))))
    assert outcome(server["plain"].send(PATHS[3], "up"))[:2] == (503, "backend_down")
    assert server.ask_intake("stats")["connections"] <= 10


def test_nginx_answers_503_while_the_intake_is_away(mock):
    with programs.nginx(f"127.0.0.1:{free_port()}", mock.address) as addresses:
        for address in addresses:
            answer = call(address, "POST", "/api/v1/write", snappy(series("up")), REMOTE_WRITE)
            assert (answer.status, answer.headers["Retry-After"]) == (503, "5")
