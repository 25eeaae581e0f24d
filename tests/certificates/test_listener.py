"""The console and the intake over TLS."""

import asyncio
import http.client
import json
import socket
import ssl
from collections import Counter
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta

import pytest
import uvloop

from keepwire.certificates import listener
from keepwire.settings.server import Settings
from tests.support import tls
from tests.support.server import ADMIN_TOKEN
from tests.support.services import free_port
from tests.support.waiting import PATIENCE, eventually, wait_until


def https(address):
    return http.client.HTTPSConnection(address, context=tls.client_context(), timeout=PATIENCE)


def get(address, path):
    with closing(https(address)) as connection:
        connection.request("GET", path, headers={"Authorization": f"Bearer {ADMIN_TOKEN}"})
        return connection.getresponse().read().decode()


def names_served(address, name, context=None):
    sock = socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])), PATIENCE)
    with (
        suppress(ssl.SSLError, ConnectionError),
        (context or tls.client_context()).wrap_socket(sock, server_hostname=name) as secure,
    ):
        return [value for _, value in secure.getpeercert()["subjectAltName"]]
    return []


@pytest.mark.slow
def test_the_console_and_the_intake_serve_the_certificates(serve, tmp_path):
    now = datetime.now(UTC)
    old = {"not_before": now - timedelta(days=80), "not_after": now + timedelta(days=10)}
    files = tls.together(tls.certificate(tmp_path), tls.certificate(tmp_path, "b.test", stem="b", **old))
    intake = {"port": 0, "tls": True, "logs_url": f"http://127.0.0.1:{free_port()}"}
    server = serve(files | {"console_tls": True, "intake": intake})
    console, intake = server.console_address, server.status()["addresses"]["intake"][0]

    link = server.cli("login").stdout.strip()
    start = f"https://localhost:{console.rpartition(':')[2]}/#/link/"
    assert link.startswith(start)
    wait_until(lambda: start in server.logs)
    with closing(https(console)) as browser:
        body = json.dumps({"secret": link.removeprefix(start)})
        browser.request("POST", "/api/v1/session/link", body, {"Content-Type": "application/json"})
        assert "; Secure" in browser.getresponse().headers["Set-Cookie"]

    weak = tls.client_context(ssl.TLSVersion.TLSv1_2)
    weak.set_ciphers("ECDHE-ECDSA-AES128-SHA256")
    for address in (console, intake):
        assert get(address, "/up").strip() == "OK"
        assert names_served(address, "b.test", tls.client_context(ssl.TLSVersion.TLSv1_2)) == ["b.test"]
        assert names_served(address, "b.test", weak) == []
    (warning,) = json.loads(get(console, "/stats"))["certificate_warnings"]
    assert "b.crt expires on" in warning

    chain = (tmp_path / "b.crt").read_bytes()
    (tmp_path / "b.crt").write_text("damaged")
    wait_until(lambda: 'keepwire_certificate_refused{worker="worker-0"} 1.0' in get(console, "/metrics"))
    assert names_served(console, "b.test") == ["b.test"]
    (tmp_path / "b.crt").write_bytes(chain)
    tls.certificate(tmp_path, "b.test", "c.test", stem="b")
    wait_until(lambda: names_served(console, "c.test") and names_served(intake, "c.test"))

    with closing(https(intake)) as idle:
        idle.request("GET", "/up")
        idle.getresponse().read()
        server.upgrade()
        assert idle.sock.recv(1) == b""
    assert [get(address, "/up").strip() for address in (console, intake)] == ["OK", "OK"]
    assert "Traceback" not in server.logs
    assert server.status()["restarts"] == 0


def test_handshakes_are_bounded_in_number_and_time(tmp_path, monkeypatch):
    monkeypatch.setattr(listener, "MAX_HANDSHAKES", 2)

    async def crowd(timeout, count):
        refusals, sock = Counter(), socket.create_server(("127.0.0.1", 0))
        sock.setblocking(False)
        settings = Settings(request_timeout=timeout, **tls.certificate(tmp_path))
        silent = [socket.create_connection(sock.getsockname(), PATIENCE) for _ in range(count)]
        server = listener.TlsListener(
            settings, [sock], asyncio.Protocol, lambda cause: refusals.update([cause])
        )
        assert await asyncio.to_thread(silent[0].recv, 1) == b""
        await eventually(lambda: refusals)
        counted = dict(refusals)
        if timeout > PATIENCE:
            assert await asyncio.to_thread(names_served, f":{sock.getsockname()[1]}", "localhost")
            assert await asyncio.to_thread(silent[count - 2].recv, 1) == b""
        server.close()
        for each in silent:
            each.close()
        return counted

    assert uvloop.run(crowd(10 * PATIENCE, 5)) == {"max_handshakes": 3}
    assert uvloop.run(crowd(0.05, 1)) == {"tls_handshake": 1}
