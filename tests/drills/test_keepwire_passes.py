"""Every drill, at a small size, on the server that it starts for itself."""

import pytest

from keepwire.limits.rate import Rate
from keepwire.tools.bench.drills import local_server
from tests.drills.rig import drill
from tests.intake.programs import nginx
from tests.intake.rig import IntakeServer
from tests.intake.stores import VictoriaMetrics
from tests.support.services import require

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _a_busy_machine_is_no_fault(monkeypatch):
    lenient = {"overload_lag": 60, "hang_timeout": 60, "write_timeout": 60, "outbox_size": "8MB"}
    monkeypatch.setattr(local_server, "SETTINGS", local_server.SETTINGS | lenient)


@pytest.mark.parametrize(
    ("name", "given", "evidence"),
    [
        ("limiter", {"rate": Rate(5, 1), "seconds": 3.5}, "against the stated 5/s"),
        (
            "stats",
            {"load": 40, "seconds": 1},
            "--stats-url counted 40 connections before the churn, 40 after",
        ),
        ("slow-clients", {"load": 3, "seconds": 1}, "3 of 3 stalled clients were cut off"),
        ("reconnect", {"load": 210}, "Wave 3: 210 of 210 were back"),
        ("upgrade", {"load": 40, "seconds": 1}, "40 of 40 clients kept their connection"),
        ("soak", {"load": 40, "seconds": 2}, "upgrades failed"),
    ],
)
async def test_the_realtime_server_passes(name, given, evidence):
    outcome = await drill(name, **given)
    assert not outcome.faults
    assert evidence in outcome.text


@pytest.mark.parametrize(
    ("name", "given", "evidence"),
    [
        ("cardinality", {"load": 3200, "seconds": 1}, "Capacity: 3,200 series"),
        ("refusals", {"load": 20}, "Back end down, OTLP traces: HTTP 503"),
        ("angry-client", {"load": 4, "seconds": 1}, "The angry client is told HTTP 403"),
        ("heavy-read", {"load": 100, "seconds": 1}, "a small query was answered"),
    ],
)
async def test_the_intake_passes(name, given, evidence):
    require("victoria-metrics")
    outcome = await drill(name, **given)
    assert not outcome.faults
    assert evidence in outcome.text


async def test_limiter_tries_the_intakes_rate_with_a_token():
    with (
        VictoriaMetrics() as store,
        IntakeServer(
            {"metrics_url": store.url}, {"only": {"id": "7", "intake_rate": "5/s"}}, console=False
        ) as server,
    ):
        port = int(server.intake_address.rpartition(":")[2])
        outcome = await drill("limiter", port, token="write-7", rate=Rate(5, 1), seconds=3.5)
    assert not outcome.faults
    assert "x HTTP 503" in outcome.text


async def test_a_rate_that_is_spent_early_is_no_fault_in_the_other_refusals():
    with (
        VictoriaMetrics() as store,
        IntakeServer(
            {"metrics_url": store.url}, {"only": {"id": "7", "intake_rate": "2/h"}}, console=False
        ) as server,
    ):
        outcome = await drill("refusals", int(server.intake_address.rpartition(":")[2]), token="write-7")
    assert not outcome.faults
    assert "Corrupt body, remote write: not tried" in outcome.text


async def test_the_shipped_nginx_site_passes_the_refusals_on():
    apps = {"only": {"id": "7", "intake_rate": "30/h"}}
    with (
        VictoriaMetrics() as store,
        IntakeServer({"metrics_url": store.url}, apps, console=False) as server,
        nginx(server.intake_address, store.address) as (proxy, _),
    ):
        outcome = await drill("refusals", int(proxy.rpartition(":")[2]), token="write-7", read_token="read-7")
    assert not outcome.faults
    assert "Over the rate, remote write: HTTP 503, Retry-After" in outcome.text
