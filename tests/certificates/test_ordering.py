"""The real server against Pebble."""

import json
import re
import socket
import ssl
import stat
import subprocess
from contextlib import suppress

import pytest
from websockets.sync.client import connect

from keepwire.certificates.schedule import is_due
from keepwire.settings.sources import load
from tests.support.pebble import DOMAIN
from tests.support.services import ROOT, require
from tests.support.waiting import PATIENCE, wait_until

pytestmark = pytest.mark.slow


def dial(address):
    return socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])), PATIENCE)


def served_serial(server, context, name=DOMAIN):
    with (
        suppress(ssl.SSLError, ConnectionError),
        context.wrap_socket(dial(server.tls_address), server_hostname=name) as sock,
    ):
        return sock.getpeercert()["serialNumber"]
    return None


def logged(server, message):
    return [record for record in server.log_records() if record["message"] == message]


def failure(server):
    wait_until(lambda: "keepwire_acme_failing{" in server.console_get("/metrics"), 2 * PATIENCE)
    return server.stats()["acme"]


def test_a_fresh_server_ends_with_wss_and_keeps_it_while_its_domains_change(start_pebble, serve, tmp_path):
    pebble = start_pebble()
    settings = pebble.settings(apps=None, acme_contact="ops@keepwire.test", domain=[DOMAIN])
    server, context = serve(settings), pebble.client_context()
    port = server.tls_address.rpartition(":")[2]
    snippet = f'wsHost: "{DOMAIN}", wsPort: {port}, wssPort: {port}'
    assert snippet in server.logs and "forceTLS: true" in server.logs
    assert "PUSHER_SCHEME=https" in server.logs
    key = server.logs.split('new Pusher("')[1].split('"')[0]
    assert snippet in server.cli("apps", "show", server.logs.split("PUSHER_APP_ID=")[1].split()[0]).stdout
    assert json.loads(server.console_get("/api/v1/endpoint")) == {"url": f"https://{DOMAIN}:{port}"}

    first = wait_until(lambda: served_serial(server, context), 2 * PATIENCE)
    with connect(
        f"wss://{DOMAIN}/app/{key}?protocol=7", sock=dial(server.tls_address), ssl=context
    ) as client:
        assert "connection_established" in client.recv(PATIENCE)
        with dial(server.acme_address) as sock:
            sock.sendall(b"GET /a?b HTTP/1.1\r\nHost: elsewhere.test\r\n\r\n")
            assert f"Location: https://{DOMAIN}:{port}/a?b\r\n".encode() in sock.recv(4096)
        assert f"Certificate: for {DOMAIN}, to be renewed" in server.cli("status").stdout
        assert "keepwire_certificate_lifetime_seconds{" in server.console_get("/metrics")
        assert server.stats()["certificate_warnings"] == []

        server.configure(domain=[DOMAIN, "bücher.keepwire.test"])
        server.upgrade()
        second = wait_until(
            lambda: served_serial(server, context, "xn--bcher-kva.keepwire.test"), 2 * PATIENCE
        )
        client.send('{"event": "pusher:ping", "data": {}}')
        assert "pusher:pong" in client.recv(PATIENCE)
    assert first != second
    assert pebble.orders == 2

    server.cli("backup", tmp_path / "copy")
    for folder in (server.data_dir, tmp_path / "copy"):
        modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in (folder / "tls").iterdir()}
        assert modes == dict.fromkeys(("account.pem", "certificate.pem", "order.json"), 0o600)
    assert not is_due(load(server.config_path, {"data_dir": tmp_path / "copy"}, {}))


def test_a_certificate_is_renewed_and_ordered_again_from_another_directory(start_pebble, serve):
    brief = start_pebble(lifetime=9)
    server = serve(brief.settings(acme_retry=1), args=["--domain", DOMAIN], console=False)
    wait_until(lambda: len(logged(server, "a certificate was issued")) >= 2, 3 * PATIENCE)

    other = start_pebble()
    assert server.stop() == 0
    server.configure(**other.settings())
    server.start()
    context = other.client_context()
    wait_until(lambda: served_serial(server, context), 2 * PATIENCE)
    assert other.orders == 1


def test_a_fault_in_dns_is_named_and_the_back_off_outlasts_a_restart(start_pebble, serve):
    pebble = start_pebble()
    pebble.break_dns(DOMAIN)
    server = serve(pebble.settings(domain=[DOMAIN]))
    before = failure(server)
    assert before["cause"] == "dns", before
    failing = server.console_get("/metrics")
    assert 'keepwire_acme_failing{cause="dns"} 1.0' in failing
    assert "records in DNS" in server.cli("status").stdout
    assert "records in DNS" in server.stats()["certificate_warnings"][0]
    assert [record["cause"] for record in logged(server, "no certificate was issued")] == ["dns"]

    pebble.break_dns(DOMAIN, False)
    assert server.stop() == 0
    assert not is_due(load(server.config_path, environ={}))
    server.start()
    assert server.stats()["acme"] == before

    (server.data_dir / "tls/order.json").unlink()
    context = pebble.client_context()
    wait_until(lambda: served_serial(server, context), 2 * PATIENCE)
    wait_until(lambda: "keepwire_acme_failing" not in server.console_get("/metrics"))
    text = failing + server.console_get("/metrics")
    alerted = re.findall(
        r"keepwire_(?:certificate|acme)_\w+", (ROOT / "deploy/prometheus/alerts.yml").read_text()
    )
    assert alerted
    assert [metric for metric in alerted if f"\n{metric}{{" not in text] == []
    lint = [require("promtool"), "check", "metrics"]
    subprocess.run(lint, input=server.console_get("/metrics"), text=True, check=True)
    assert pebble.orders == 2


def test_a_closed_port_80_is_named(start_pebble, serve):
    server = serve(start_pebble().settings(domain=[DOMAIN], acme_port=0))
    assert failure(server)["cause"] == "port_80"
