"""The neighbours drill produces each overload, finds harm, and passes no load that did not happen."""

import re

import pytest

from keepwire.tools.bench.drills import local_server
from keepwire.tools.bench.drills.base import CannotRun
from keepwire.tools.bench.drills.monitor import ProcessMonitor
from keepwire.tools.bench.drills.neighbours import judge
from keepwire.tools.bench.drills.neighbours.noisy import HTTP, RawClient
from keepwire.tools.bench.tally import Tally
from keepwire.tools.bench.target import Target
from tests.bench.test_engine import Wire
from tests.drills import faulty
from tests.drills.rig import drill


@pytest.fixture
def _a_busy_machine_is_no_fault(monkeypatch):
    monkeypatch.setattr(
        local_server, "SETTINGS", local_server.SETTINGS | {"overload_lag": 60, "hang_timeout": 60}
    )
    monkeypatch.setattr(judge, "MAX_RISE_MS", 10**6)
    monkeypatch.setattr(judge, "_IDLE_MS", 10**6)


async def against(server, *rows):
    with server.running() as port:
        noisy = Target("127.0.0.1", port, "2", "other", "secret")
        return await drill("neighbours", port, noisy=noisy, only=rows, load=1)


@pytest.mark.slow
@pytest.mark.usefixtures("_a_busy_machine_is_no_fault")
async def test_every_overload_is_produced_on_a_server_of_its_own():
    outcome = await drill("neighbours", load=1)
    for evidence in (
        "subscribe-flood: 2,400 of 2,400 subscribes were accepted",
        "presence-crowd: 49 of 49 members joined",
        "large-members: 10 of 10 members joined",
        "list-channels: 2 of 2 listings were accepted",
        "declared-bodies: the server was still waiting for 1 of 1",
        "unfinished-frames: the server was still waiting for 21 of 21",
        "history-flood: 1 of 1 publishes were accepted",
        "idempotency-keys: 5,100 of 5,100 publishes were accepted",
        "descriptors: NOT RUN: the server's limit was not reached with 250 sockets",
        "wide-publish: 1 of 1 publishes were accepted",
        "history-channels: 3 of 3 publishes were accepted",
        "mass-departure: 20 members left",
        "costly-patterns: 240 of 240 subscribes were accepted",
        "webhooks hung",
    ):
        assert evidence in outcome.text
    assert len(re.findall(r"^ok .*: 0 sockets closed", outcome.text, re.MULTILINE)) == 13
    assert not re.search(r"^ok +descriptors", outcome.text, re.MULTILINE)


@pytest.mark.slow
@pytest.mark.usefixtures("_a_busy_machine_is_no_fault")
async def test_it_finds_sockets_closed_for_a_neighbours_sake():
    outcome = await against(faulty.SharesItsConnections(), "subscribe-flood")
    assert outcome.found("subscribe-flood: 5 sockets closed", "code 4100")


@pytest.mark.slow
@pytest.mark.usefixtures("_a_busy_machine_is_no_fault")
async def test_it_finds_a_key_that_a_neighbour_evicted():
    outcome = await against(faulty.SharesItsKeys(room=100), "idempotency-keys")
    assert outcome.found("idempotency-keys", "2 x repeated")


@pytest.mark.slow
@pytest.mark.usefixtures("_a_busy_machine_is_no_fault")
async def test_a_load_that_did_not_happen_is_no_pass(capsys):
    rows = "declared-bodies", "history-flood", "idempotency-keys", "dead-webhooks"
    with pytest.raises(CannotRun, match="none of the overloads"):
        await against(faulty.SharesItsKeys(room=0), *rows)
    assert re.findall(r"(\S+): NOT RUN", capsys.readouterr().out) == list(rows)


@pytest.mark.parametrize(("milliseconds", "passes"), [(14, True), (16, False)])
def test_the_p99_may_rise_by_10_ms(milliseconds, passes):
    baseline, seen = Tally(), Tally()
    baseline.latency.record(5000)
    seen.latency.record(milliseconds * 1000)
    assert all(holds for holds, _ in judge._findings(seen, baseline, ProcessMonitor(None, 1))) == passes


@pytest.mark.parametrize("piece", [1, 7, 1000])
def test_answers_are_counted_once_however_they_are_cut(piece):
    client, answers = RawClient(), b"HTTP/1.1 200 OK\r\n\r\nHTTP/1.1 503 No\r\n\r\nHTTP/1.1 200 OK\r\n\r\n"
    client.connection_made(Wire())
    client.send(b"", HTTP, answers=3)
    for at in range(0, len(answers), piece):
        client.data_received(answers[at : at + piece])
    assert (client.accepted, client.refused, client.answered.is_set()) == (2, 1, True)
