import asyncio
import base64
import json
import socket
import ssl
import subprocess
import sys
import time

import pytest
from aiohttp import web

from keepwire.webhooks import client, delivery_log, endpoint, sender
from tests.support.server import APP
from tests.support.waiting import PATIENCE, eventually
from tests.webhooks.dns import stall_slow_names

LOOPBACK = {"stored": True, "webhook_networks": ["127.0.0.1"]}


def data_of(receiver):
    return [event["data"] for event in receiver.events]


async def test_a_webhook_has_pushers_headers_which_settings_cannot_replace(start, receiver):
    headers = {"X-Token": "abc", "content-type": "text/plain", "x-pusher-key": "other", "Content-Length": "1"}
    start({"url": receiver.url, "headers": headers}).emit('é "😀" \n')
    await receiver.wait_for(1)
    assert data_of(receiver) == ['é "😀" \n']
    sent = receiver.calls[0].request.raw_headers
    assert {(b"Content-Type", b"application/json"), (b"X-Pusher-Key", b"key1"), (b"X-Token", b"abc")} < {
        *sent
    }
    assert len({name.lower() for name, _ in sent}) == len(sent)


async def test_each_webhook_gets_only_its_kinds_and_channels(start, listen):
    by_kind, by_channel = await listen(), await listen()
    rig = start({"url": by_kind.url, "events": ["cache_miss"]}, {"url": by_channel.url, "channels": ["*-b"]})
    rig.emit(channel="private-a")
    rig.emit(channel="private-b")
    rig.service.emit(rig.policy, {"name": "cache_miss", "channel": "cache-a"})
    await rig.idle()
    assert by_kind.summary == [("cache_miss", "cache-a")]
    assert by_channel.summary == [("client_event", "private-b")]


async def test_two_webhooks_with_one_url_keep_their_own_headers(start, receiver):
    start(*({"url": receiver.url, "headers": {"X-Which": which}} for which in "ab")).emit()
    await receiver.wait_for(2)
    assert sorted(call.request.headers["X-Which"] for call in receiver.calls) == ["a", "b"]


async def test_cache_misses_within_a_second_are_merged(start, receiver):
    rig = start(receiver)
    for channel in ("cache-a", "cache-a", "cache-b", "cache-a"):
        rig.service.emit(rig.policy, {"name": "cache_miss", "channel": channel})
    await rig.counted(pending=0, delivered=2)
    rig.skip(1.1)
    rig.service.emit(rig.policy, {"name": "cache_miss", "channel": "cache-a"})
    await rig.counted(pending=0, delivered=3)


async def test_text_that_is_not_unicode_is_counted_and_raises_nothing(start, receiver):
    rig = start(receiver)
    rig.emit("\ud800")
    rig.presence("presence-a", "\ud800", True)
    await rig.counted(dropped=2, pending=0)


async def test_a_channels_webhooks_arrive_in_order_and_reuse_connections(start, receiver):
    rig = start(receiver)
    for number in range(30):
        rig.emit(number)
    await rig.idle()
    assert data_of(receiver) == [str(number) for number in range(30)]
    assert len({call.port for call in receiver.calls}) < 5


async def test_different_channels_go_out_side_by_side_up_to_a_limit(start, receiver):
    receiver.gate.clear()
    rig = start(receiver)
    for number in range(20):
        rig.emit(channel=f"private-{number}")
    await eventually(lambda: len(receiver.calls) >= endpoint.MAX_REQUESTS)
    assert [report["status"] for report in rig.deliveries] == ["sending"] * endpoint.MAX_REQUESTS
    receiver.gate.set()
    await rig.counted(delivered=20)


async def test_batches_are_bounded_and_leave_encrypted_channels_out(start, receiver):
    rig = start({"url": receiver.url, "batch": True})
    for number in range(150):
        rig.emit(number)
        if number == 10:
            rig.presence("private-encrypted-a", None, True)
    for _ in range(2):
        rig.emit("x" * 40_000)
    await rig.idle()
    assert sorted(len(call.events) for call in receiver.calls) == [1, 1, 51, 100]
    assert [{"name": "channel_occupied", "channel": "private-encrypted-a"}] in [
        call.events for call in receiver.calls
    ]
    assert [event["data"] for event in receiver.events if "data" in event][:150] == list(map(str, range(150)))


async def test_a_retry_keeps_its_id_and_is_signed_afresh_with_the_current_secret(start, receiver):
    receiver.status = 500
    rig = start(receiver, **LOOPBACK)
    rig.emit()
    await rig.counted(failed_attempts=1)
    await eventually(lambda: time.time() * 1000 > receiver.calls[0].verified["time_ms"] + 1)
    rig.store([receiver], secret="rotated")
    receiver.secret, receiver.status = "rotated", 204
    rig.skip(1)
    await rig.counted(delivered=1, pending=0)
    first, second = receiver.calls
    assert (first.id, first.events) == (second.id, second.events)
    assert second.verified["time_ms"] > first.verified["time_ms"]


async def test_retries_back_off_and_end_after_five_minutes_and_can_then_be_asked_for(start, receiver):
    receiver.status = 503
    rig = start(receiver)
    rig.emit()
    await rig.counted(failed_attempts=1)
    times = [0]
    for second in range(1, 302):
        rig.skip(1)
        await rig.service.settle(PATIENCE)
        rig.service.resume()
        times += [second] * (len(receiver.calls) - len(times))
    assert times[:3] == [0, 1, 3]
    assert times[-1] in (300, 301)
    assert 14 <= len(times) <= 19
    (report,) = rig.deliveries
    assert (report["status"], report["http_status"], report["attempts"]) == ("failed", 503, len(times))

    receiver.status = 200
    assert not rig.service.retry("another app", report["id"])
    assert rig.service.retry(APP.id, report["id"])
    rig.skip(0)
    await rig.counted(delivered=1, failed=1, pending=0)
    assert not rig.service.retry(APP.id, report["id"])


async def test_a_rejected_webhook_holds_up_no_later_one_and_can_be_hurried(start, receiver):
    receiver.status = 400
    rig = start(receiver)
    rig.emit("first")
    await rig.counted(failed_attempts=1)
    receiver.status = 200
    rig.emit("second")
    await rig.counted(delivered=1)
    assert rig.service.retry(APP.id, receiver.calls[0].id)
    await rig.idle()
    assert data_of(receiver) == ["second", "first"]


async def test_an_endpoint_that_is_down_is_probed_slowly_and_catches_up_when_it_is_back(start, receiver):
    receiver.status = 502
    rig = start(receiver)
    for number in range(40):
        rig.emit(number)
    await rig.counted(failed_attempts=endpoint.DOWN_AFTER)
    rig.skip(0.11)
    await rig.counted(failed_attempts=endpoint.DOWN_AFTER + 1)
    assert "sending" not in {report["status"] for report in rig.deliveries}
    receiver.status = 200
    rig.skip(1.1)
    await rig.counted(delivered=40)


async def test_a_hanging_endpoint_delays_no_other(start, listen, monkeypatch):
    monkeypatch.setattr(client, "TIMEOUT", 10 * PATIENCE)
    hanging, healthy = await listen(), await listen()
    hanging.gate.clear()
    rig = start(hanging, healthy, limits={"descriptors": 7})
    for number in range(20):
        rig.emit(channel=f"private-{number}")
    await rig.counted(delivered=20, pending=20, failed_attempts=0)
    await eventually(lambda: hanging.calls)
    assert len(hanging.calls) <= 2


async def test_slow_names_delay_no_other_name(start, receiver, monkeypatch):
    answer = stall_slow_names(monkeypatch)
    names = [*(f"slow{number}" for number in range(19)), "quick"]
    rig = start(*({"url": f"http://{name}.test:{receiver.port}/"} for name in names))
    try:
        rig.emit()
        await rig.counted(delivered=1, pending=19, failed_attempts=0)
    finally:
        answer.set()
    await rig.counted(delivered=20)


async def test_a_full_queue_loses_its_oldest_and_counts_them(start, receiver, monkeypatch):
    monkeypatch.setattr(endpoint, "MAX_DELIVERIES", 5)
    rig = start(receiver)
    for number in range(8):
        rig.emit(number)
    await rig.counted(dropped=3, delivered=5)
    assert data_of(receiver) == list("34567")


async def test_a_queue_is_bounded_in_bytes(start, receiver, monkeypatch):
    monkeypatch.setattr(endpoint, "MAX_BYTES", 35_000)
    rig = start(receiver)
    for _ in range(8):
        rig.emit("x" * 10_000)
    await rig.counted(dropped=5, delivered=3)


async def test_when_all_queues_together_are_full_the_largest_loses(start, listen):
    large, small = await listen(), await listen()
    rig = start(
        {"url": large.url, "channels": ["large"]},
        {"url": small.url, "channels": ["small"]},
    )
    rig.service.queue_budget.limit = 108_000
    for channel in ["small"] + ["large"] * 20 + ["small"] * 2:
        rig.emit("x" * 10_000, channel)
    await rig.counted(dropped=13, pending=0)
    assert (len(large.events), len(small.events)) == (7, 3)


async def test_a_delivery_whose_turn_never_came_is_given_up(start, receiver):
    receiver.gate.clear()
    rig = start(receiver)
    rig.emit()
    rig.emit()
    await eventually(lambda: receiver.calls)
    rig.skip(400)
    assert (rig.counters["failed"], rig.deliveries[0]["attempts"]) == (1, 0)


async def test_deliveries_to_a_removed_webhook_are_abandoned(start, listen):
    removed, kept = await listen(), await listen()
    rig = start(removed, kept, **LOOPBACK)
    rig.emit()
    rig.store([kept])
    await rig.counted(abandoned=1, delivered=1)
    assert not removed.calls


async def test_redirects_cookies_and_proxy_variables_are_ignored(start, listen, monkeypatch):
    receiver, elsewhere = await listen(), await listen()
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{elsewhere.port}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)

    async def redirect(request):
        return web.Response(status=307, headers={"Location": elsewhere.url, "Set-Cookie": "a=b"})

    receiver.answer = redirect
    rig = start({"url": f"http://localhost:{receiver.port}/"})  # No client keeps an IP address's cookies.
    rig.emit()
    rig.emit()
    await rig.counted(failed_attempts=2)
    assert rig.deliveries[0]["http_status"] == 307
    assert "Cookie" not in receiver.calls[1].request.headers
    assert not elsewhere.calls


@pytest.mark.parametrize("chunk", [b"x" * 65536, b""], ids=["endless", "stalled"])
async def test_a_success_counts_whatever_its_body_does(start, receiver, chunk):
    async def never_finish(request):
        response = web.StreamResponse()
        await response.prepare(request)
        while request.transport and not request.transport.is_closing():
            await response.write(chunk)
            await asyncio.sleep(0.01)
        return response

    receiver.answer = never_finish
    rig = start(receiver)
    rig.emit()
    await rig.counted(delivered=1, failed_attempts=0)


@pytest.mark.slow
async def test_reports_and_logs_name_the_cause_and_no_credential(start, receiver, monkeypatch, capfd):
    monkeypatch.setattr(client, "TIMEOUT", 1)
    monkeypatch.setattr(sender.log, "_held", {})
    receiver.gate.clear()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hosts = [f"127.0.0.1:{port}" for port in (closed.getsockname()[1], receiver.port)]
        rig = start(*({"url": f"http://me:hunter2@{host}/hook?token=hunter2"} for host in hosts))
        rig.emit()
        await rig.counted(failed_attempts=2)
    assert {report["url"]: report["error"] for report in rig.deliveries} == {
        f"http://{hosts[0]}/hook": "connection refused",
        f"http://{hosts[1]}/hook": "no answer within 1 s",
    }
    assert receiver.calls[0].request.headers["Authorization"][6:] == base64.b64encode(b"me:hunter2").decode()
    logs = capfd.readouterr().err
    assert "webhook will be retried" in logs
    assert "hunter2" not in logs + json.dumps(rig.deliveries)


async def test_reports_are_bounded_and_newest_first(start, receiver):
    rig = start(receiver)
    for _ in range(delivery_log.MAX_REPORTS + 5):
        rig.emit()
    await rig.idle()
    assert [report["id"] for report in rig.deliveries] == [call.id for call in receiver.calls[:4:-1]]
    assert rig.deliveries[0] == {
        "id": receiver.calls[-1].id,
        "url": receiver.url,
        "events": ["client_event"],
        "status": "delivered",
        "http_status": 200,
        "error": None,
        "attempts": 1,
        "time": pytest.approx(time.time(), abs=PATIENCE),
        "retryable": False,
    }
    assert rig.counters["evicted_reports"] == 5


@pytest.fixture
async def tls_receiver(listen, tmp_path):
    """Its certificate, in cert.pem, is self-signed."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost"
    command += " -addext subjectAltName=DNS:localhost -keyout key.pem -out cert.pem"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    return await listen(ssl_context=context)


async def test_an_untrusted_certificate_gets_no_webhook(start, tls_receiver):
    rig = start(tls_receiver)
    rig.emit()
    await rig.counted(failed_attempts=1)
    assert rig.deliveries[0]["error"].startswith("bad certificate: self")
    assert not tls_receiver.calls


DELIVER_ONE = """
import json, sys, uvloop
from keepwire.settings.server import Settings
from keepwire.tenants.directory import Directory
from keepwire.webhooks.service import Webhooks

async def main(settings):
    directory = Directory(settings)
    webhooks, before = Webhooks(settings, directory, 0), set(sys.modules)
    webhooks.start(resumed=False)
    webhooks.presence(directory.by_id["1"], "a", None, True)
    await webhooks.close(60)
    print(webhooks.counters("1")["delivered"], sorted(set(sys.modules) - before))

uvloop.run(main(Settings.model_validate(json.loads(sys.argv[1]))))
"""


@pytest.mark.slow
async def test_https_works_on_uvloop_and_imports_nothing_late(tls_receiver, tmp_path, monkeypatch):
    """After an install, a late import would load the next release's file into the running worker."""
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
    hooks = [{"url": f"https://a:b@{host}:{tls_receiver.port}/"} for host in ("localhost", "\uff4cocalhost")]
    settings = json.dumps({"data_dir": str(tmp_path), "apps": [APP.config(webhooks=hooks)]})
    command = [sys.executable, "-c", DELIVER_ONE, settings]
    result = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("2 []\n", "")
    assert tls_receiver.summary == [("channel_occupied", "a")] * 2
