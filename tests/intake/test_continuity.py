"""Upgrades, restarts and several nodes."""

import http.client
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from tests.intake.formats import json_line, many, series
from tests.intake.rig import IntakeServer
from tests.intake.stores import exchange
from tests.support.redis import Redis
from tests.support.services import free_port
from tests.support.waiting import PATIENCE, wait_until

pytestmark = pytest.mark.slow
FAST = {"intake_rate": "1000000/min"}


@pytest.fixture(scope="module")
def server(mock_backends):
    apps = {"full": {"max_series": 3}, "hasty": {"intake_rate": "1/h"}, "busy": FAST, "unlucky": FAST}
    with IntakeServer(mock_backends, apps, {"hang_timeout": 600}, console=False) as server:
        yield server


class Line:
    """One keep-alive connection, of a client that never retries."""

    def __init__(self, app):
        self.connection = http.client.HTTPConnection(app.address, timeout=PATIENCE)
        self._headers = {"Authorization": f"Bearer {app.token}"}

    def post(self, path, body):
        return exchange(self.connection, "POST", path, body, self._headers)

    def close(self):
        self.connection.close()


def under_load(app, action):
    """Sends a new series in each request while `action` runs. Returns how many were sent."""
    numbers, done = count(), threading.Event()

    def send():
        line = Line(app)
        while not done.wait(0.01):
            assert line.post("/api/v1/import/prometheus", b'up{n="%d"} 1' % next(numbers)).status == 204
        line.close()

    with ThreadPoolExecutor(2) as pool:
        senders = [pool.submit(send) for _ in range(2)]
        try:
            action()
        finally:
            done.set()
    for sender in senders:
        sender.result()
    return next(numbers)


def test_an_upgrade_keeps_connections_samples_series_counts_and_rates(server, store, stack):
    full, hasty, busy = server["full"], server["hasty"], server["busy"]
    assert full.left_out(many("up", 4)) == "max_series=1"
    assert hasty.write().status == 204
    idle = [Line(busy) for _ in range(250)]
    for line in idle:
        stack.callback(line.close)
        assert line.post("/insert/jsonline", json_line("before")).status == 200
    half_sent = Line(busy).connection
    stack.callback(half_sent.close)
    head = f"POST /insert/jsonline HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {busy.token}\r\nContent-Le"
    half_sent.send(head.encode())
    old = server.child_pid("intake")

    def upgrade():
        with ThreadPoolExecutor(1) as pool:
            upgraded = pool.submit(server.upgrade)
            wait_until(lambda: server.child_pid("intake") != old, 3 * PATIENCE)
            wait_until(lambda: not (server.data_dir / f"run/intake-{old}.heir").exists())
            half_sent.send(b"ngth: 2\r\n\r\n{}")
            assert half_sent.sock.recv(100).startswith(b"HTTP/1.1 200")
            upgraded.result()

    sent = under_load(busy, upgrade)
    for line in idle:
        assert line.post("/insert/jsonline", json_line("after")).status == 200
    assert len(store.stored["metrics", busy.place]) == sent
    report = wait_until(lambda: answered(busy))
    assert (report["active_series"], report["new_series_today"]) == (sent, sent)
    assert (report["taken"]["samples"], report["taken"]["log_lines"]) == (sent, 501)
    assert full.left_out(series("up", n=9), many("up", 3)) == "max_series=1"
    assert full.report()["left_out"] == {"max_series": 2}
    assert hasty.write().cause == "rate"


def answered(app):
    try:
        return app.report()
    except OSError:
        return None


def test_a_failed_upgrade_gives_everything_back_to_the_old_intake(server, store):
    app, old, worker = server["unlucky"], server.child_pid("intake"), server.worker_pid
    lines = []

    def fail_upgrade():
        with ThreadPoolExecutor(1) as pool:
            os.kill(worker, signal.SIGSTOP)  # The upgrade waits for it, with both intakes serving.
            result = pool.submit(server.cli, "upgrade", check=False)

            def new_intake_has_a_connection():
                lines.append(line := Line(app))
                assert line.post("/insert/jsonline", b"{}").status == 200
                return app.report()["taken"].get("log_lines", 0) < len(lines)

            wait_until(lambda: len(list(server.data_dir.glob("run/intake-*.heir"))) == 2, 3 * PATIENCE)
            wait_until(new_intake_has_a_connection)
            os.kill(worker, signal.SIGKILL)
            assert result.result().returncode

    sent = under_load(app, fail_upgrade)
    assert server.child_pid("intake") == old
    for line in lines:
        assert line.post("/insert/jsonline", b"{}").status == 200
        line.close()
    report = app.report()
    assert (report["active_series"], report["taken"]) == (
        sent,
        {"samples": sent, "log_lines": 2 * len(lines), "log_bytes": 6 * len(lines)},
    )
    server.wait_ready()


def test_switching_the_intake_off_or_moving_its_port_is_refused_by_name(server):
    intake = server.config["intake"]
    for changed, name in ((None, "intake"), (intake | {"port": free_port()}, "intake.port")):
        server.configure(intake=changed)
        assert f"{name} cannot change in an upgrade" in server.cli("upgrade", check=False).stderr
    server.configure(intake=intake)


def test_switching_the_intake_on_is_refused_by_name(serve, mock_backends):
    server = serve()
    server.configure(intake=mock_backends | {"port": 0})
    assert "intake cannot change in an upgrade" in server.cli("upgrade", check=False).stderr


def test_series_survive_a_restart_and_a_damaged_file_stops_nothing(start, mock_backends):
    server = start(mock_backends, {"full": {"max_series": 3}})
    server["full"].write(many("up", 3))
    assert server.stop() == 0
    assert server.start()["full"].left_out(many("other", 2), many("up", 3)) == "max_series=2"

    old = server.child_pid("intake")
    (server.data_dir / "run/series").write_bytes(b"\x83\xa7damaged")
    os.kill(old, signal.SIGKILL)
    assert server["full"].left_out(many("other", 2)) is None
    wait_until(lambda: "known series could not be read" in server.logs)


def test_nodes_share_series_and_rates_and_carry_on_without_redis(start, stack, mock_backends):
    redis = stack.enter_context(Redis())
    apps = {"full": {"id": "7", "max_series": 3}, "hasty": {"id": "8", "intake_rate": "2/h"}}
    apps["churning"] = {"id": "9", "max_new_series": 2}
    one = start(mock_backends, apps, {"redis": redis.url})
    two = start(mock_backends, apps, {"redis": redis.url})
    assert one["full"].left_out(many("up", 2)) is None
    assert two["full"].left_out(many("up", 4)) == "max_series=1"
    assert one["full"].left_out(many("up", 4)) == "max_series=1"
    assert one["churning"].left_out(series("a")) is None
    assert two["churning"].left_out(series("a"), series("b"), series("c")) == "max_new_series=1"
    assert [node["hasty"].write().status for node in (one, two, one, two)] == [204, 204, 503, 503]
    keys = redis.client.keys("kw:{7}:intake:*")
    assert len(keys) == 3 and all(redis.client.ttl(key) > 0 for key in keys)

    redis.kill()
    assert two["full"].left_out(many("up", 4)) == "max_series=1"
    assert one["full"].left_out(many("up", 3)) is None
    redis.start()

    def refilled():
        assert one["full"].left_out(many("up", 3)) is None
        return redis.client.zcard("kw:{7}:intake:series") == 3

    wait_until(refilled)


def test_the_budget_follows_a_sentinel_failover(start, stack, mock_backends):
    master = stack.enter_context(Redis("repl-diskless-sync-delay 0"))
    replica = stack.enter_context(Redis(f"replicaof 127.0.0.1 {master.port}", "replica-read-only no"))
    wait_until(lambda: replica.client.info()["master_link_status"] == "up")
    sentinel = stack.enter_context(
        Redis(f"sentinel monitor main 127.0.0.1 {master.port} 1", args=["--sentinel"])
    )
    url, key = f"redis+sentinel://127.0.0.1:{sentinel.port}/main", "kw:{7}:intake:series"
    app = start(mock_backends, {"full": {"id": "7", "max_series": 3} | FAST}, {"redis": url})["full"]

    def replica_knows_both():
        assert app.left_out(many("up", 2)) is None
        return replica.client.zcard(key) == 2

    wait_until(replica_knows_both)
    wait_until(lambda: [each["flags"] for each in sentinel.client.sentinel_slaves("main")] == ["slave"])
    replica.client.zpopmin(key)  # As if it lagged.
    sentinel.client.sentinel_failover("main")
    wait_until(lambda: sentinel.client.sentinel_get_master_addr_by_name("main", True)[1] == replica.port)
    # The intake moves with no request in progress, so no failure tells it that anything was lost.
    wait_until(lambda: any(each["cmd"].startswith("script") for each in replica.client.client_list()))
    wait_until(lambda: app.server.ask_intake("stats")["redis"]["up"])
    wait_until(replica_knows_both)
    replica.client.zadd(key, {"elsewhere": 2**40})  # As if another node had admitted a series.
    assert app.left_out(many("up", 3)) == "max_series=1"
