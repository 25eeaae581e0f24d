"""The shipped scrape configuration, alerts and dashboard, under a Prometheus that watches a real server."""

import asyncio
import json
import re
import subprocess
from urllib.parse import urlencode

import pytest

from tests.support.api import fetch
from tests.support.nginx import adapted
from tests.support.server import ADMIN_TOKEN
from tests.support.services import ROOT, free_port, require, wait_for_port
from tests.support.waiting import PATIENCE, eventually

pytestmark = pytest.mark.slow

DASHBOARD = json.loads((ROOT / "deploy/grafana/keepwire.json").read_text())


@pytest.fixture
def server(serve):
    return serve()


@pytest.fixture
def prometheus(server, tmp_path):
    """Gives a function that asks it. Only addresses and waits differ from the shipped files."""
    (tmp_path / "token").write_text(ADMIN_TOKEN)
    changes = {
        "127.0.0.1:6002": server.console_address,
        "/etc/prometheus/keepwire.token": tmp_path / "token",
        "15s": "1s",
        "rule_files": "global: {evaluation_interval: 1s}\nrule_files",
    }
    (tmp_path / "prometheus.yml").write_text(adapted("prometheus/prometheus.yml", changes))
    for rules in ROOT.glob("deploy/prometheus/*alerts.yml"):
        (tmp_path / rules.name).write_text(re.sub(r"for: \w+", "for: 1s", rules.read_text()))
    address = f"127.0.0.1:{(port := free_port())}"

    async def ask(route, **params):
        answer = await fetch(address, f"/api/v1/{route}?{urlencode(params)}")
        assert answer.status in (200, 503), answer.text  # It answers 503 while it starts.
        return answer.json()["data"] if answer.status == 200 else {}

    # Debian's build would otherwise take the system's configuration and data.
    flags = "--config.file=prometheus.yml", "--storage.tsdb.path=tsdb", f"--web.listen-address={address}"
    with subprocess.Popen([require("prometheus"), *flags], cwd=tmp_path) as process:
        try:
            wait_for_port(port, process)
            yield ask
        finally:
            process.kill()


def dashboard_queries():
    everything = {f"${each['name']}": each.get("allValue", "") for each in DASHBOARD["templating"]["list"]}
    values = everything | {"$__rate_interval": "1m", "$__range": "6h"}
    for panel in DASHBOARD["panels"]:
        for target in panel["targets"]:
            yield re.sub(r"\$\w+", lambda name: values[name[0]], target["expr"])


async def test_every_query_has_data_and_an_alert_fires_when_the_server_stops(
    server, prometheus, connect, tmp_path
):
    client = await connect(server)
    await client.subscribe("news")
    await client.send("an unknown event")
    await server.api().publish("news")
    await fetch(server.address, "/no-such-page")
    await asyncio.to_thread(server.cli, "backup", tmp_path / "copy")
    queries = {
        *dashboard_queries(),
        *re.findall(r"```promql\n(.*)", (ROOT / "docs/monitoring.md").read_text()),
    }

    async def all_have_data():
        for query in list(queries):
            if (await prometheus("query", query=query)).get("result"):
                queries.remove(query)
        return not queries

    async def firing():
        alerts = (await prometheus("alerts"))["alerts"]
        return {each["labels"]["alertname"] for each in alerts if each["state"] == "firing"}

    async def is_down():
        return "KeepwireDown" in await firing()

    try:
        await eventually(all_have_data, 3 * PATIENCE)
    finally:
        print("Without data:", *queries, sep="\n")
    for variable in DASHBOARD["templating"]["list"][1:]:
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        assert await prometheus(f"label/{label}/values", **{"match[]": metric})

    await asyncio.to_thread(server.stop)
    await eventually(is_down, 3 * PATIENCE)
