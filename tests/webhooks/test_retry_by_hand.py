"""Deliveries that were given up, or that wait, and what the console can do about them."""

import pytest

from keepwire.protocol.names import Invalid
from keepwire.webhooks import client, delivery_log, sender
from tests.support.server import APP
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

LOOPBACK = {"stored": True, "webhook_networks": ["127.0.0.1"]}


async def give_up(rig, receiver, *texts):
    receiver.status, failed = 500, rig.counters["failed"]
    for number, text in enumerate(texts):
        rig.emit(text, channel=f"private-{number}")
    await eventually(lambda: [each["status"] for each in rig.deliveries].count("retrying") == len(texts))
    rig.skip(sender.RETRY_FOR + 1)
    await rig.counted(failed=failed + len(texts))
    receiver.status = 200
    return rig.deliveries[0]["id"]


def listed(rig, delivery_id):
    return next(each for each in rig.deliveries if each["id"] == delivery_id)


@pytest.mark.parametrize("meanwhile", [None, "restart", "upgrade"])
async def test_a_failure_can_be_retried_however_many_followed(start, receiver, meanwhile):
    rig = start(receiver)
    lost = await give_up(rig, receiver, "lost")
    for _ in range(delivery_log.MAX_REPORTS + 1):
        rig.emit()
    await rig.idle()
    if meanwhile:
        await getattr(rig, meanwhile)()
    assert rig.counters["pending"] == 0
    assert listed(rig, lost).items() >= {"status": "failed", "http_status": 500, "retryable": True}.items()
    assert rig.service.retry(APP.id, lost)
    await rig.idle()
    assert (receiver.accepted[-1].id, receiver.events[-1]["data"]) == (lost, "lost")
    await rig.restart()
    assert rig.deliveries == []


@pytest.mark.parametrize("given_up", [True, False])
async def test_a_retry_goes_to_the_corrected_url_and_to_no_other(start, listen, given_up):
    other, wrong, right = await listen(), await listen(), await listen()
    rig = start(other, wrong, **LOOPBACK)
    wrong.status = 404
    rig.emit("once")
    await rig.counted(delivered=1, failed_attempts=1)
    rig.store([other, right])
    if given_up:
        rig.skip(2)
        await rig.counted(abandoned=1)
    assert rig.service.retry(APP.id, wrong.calls[0].id)
    await rig.counted(delivered=2, pending=0)
    assert [len(each.calls) for each in (other, wrong, right)] == [1, 1, 1]
    assert listed(rig, right.calls[0].id)["url"] == right.url
    assert rig.service.queue_budget.used == 0


async def test_a_retry_that_no_webhook_wants_says_so_and_keeps_the_delivery(start, receiver):
    rig = start(receiver, **LOOPBACK)
    lost = await give_up(rig, receiver, "lost")
    rig.store([{"url": f"{receiver.url}/other", "events": ["member_added"]}])
    with pytest.raises(Invalid, match="none of the app's webhooks wants"):
        rig.service.retry(APP.id, lost)
    assert list(rig.service.retry_all(APP.id)) == [False]
    assert listed(rig, lost)["retryable"]


async def test_all_that_were_given_up_can_be_retried_at_once(start, receiver):
    rig = start(receiver)
    await give_up(rig, receiver, "a", "b", "c")
    assert list(rig.service.retry_all(APP.id)) == [True] * 3
    await rig.counted(delivered=3)
    assert sorted(event["data"] for event in receiver.events) == ["a", "b", "c"]
    assert list(rig.service.retry_all(APP.id)) == []


async def test_a_copy_that_is_pushed_out_is_counted_and_leaves_the_journal(start, receiver):
    rig = start(receiver)
    large = "x" * int(rig.service.budget.limit * 0.008)  # Two fit.
    first = await give_up(rig, receiver, large)
    await give_up(rig, receiver, large, large)
    assert (rig.counters["evicted_retries"], listed(rig, first)["retryable"]) == (1, False)
    await rig.restart()
    assert (len(rig.deliveries), rig.counters["evicted_retries"]) == (2, 0)


async def test_a_receiver_that_hangs_shows_its_cause_during_the_next_attempt(start, receiver, monkeypatch):
    monkeypatch.setattr(client, "TIMEOUT", 0.05)
    receiver.gate.clear()
    rig = start(receiver)
    rig.emit()
    await rig.counted(failed_attempts=1)
    monkeypatch.setattr(client, "TIMEOUT", 600)
    rig.skip(2)
    await eventually(lambda: rig.deliveries[0]["status"] == "sending")
    assert rig.deliveries[0]["error"] == "no answer within 0.05 s"
