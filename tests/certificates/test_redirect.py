import asyncio
import json

import pytest

from keepwire.certificates import redirect
from keepwire.certificates.state import challenges_path
from keepwire.settings.server import Settings
from keepwire.system import files
from tests.support.waiting import PATIENCE, eventually


@pytest.fixture
async def site(tmp_path):
    site = redirect.Site(Settings(data_dir=tmp_path, domain="a.test,b.test"), 443)
    server = await asyncio.get_running_loop().create_server(lambda: redirect.Visit(site), "127.0.0.1", 0)
    site.address = server.sockets[0].getsockname()
    yield site
    server.close()


async def ask(site, request):
    reader, writer = await asyncio.open_connection(*site.address)
    writer.write(request)
    try:
        return (await asyncio.wait_for(reader.read(), PATIENCE)).decode()
    finally:
        writer.close()


@pytest.mark.parametrize(
    ("target", "host", "location"),
    [
        ("/x?y=%0d%0a", "B.test.:80", "https://b.test/x?y=%0d%0a"),
        ("/", "other.test", "https://a.test/"),
        ("/", "b.test:1@other.test", "https://b.test/"),
        ("//other.test/", "b.test", "https://b.test//other.test/"),
        ("http://other.test/x", "other.test", "https://a.test/"),
    ],
)
async def test_a_redirect_leads_only_to_a_domain_of_ours(site, target, host, location):
    answer = await ask(site, f"GET {target} HTTP/1.1\r\nHost: {host}\r\n\r\n".encode() * 2)
    assert answer.startswith("HTTP/1.1 308 ")
    assert f"\r\nLocation: {location}\r\n" in answer
    assert answer.count("HTTP/1.1") == 1


async def test_only_a_pending_challenge_is_answered(site):
    path = "/.well-known/acme-challenge/token"
    files.replace(challenges_path(site.settings.data_dir), json.dumps({path: "proof"}).encode())
    assert (await ask(site, f"GET {path} HTTP/1.1\r\n\r\n".encode())).endswith("\r\n\r\nproof")
    assert (await ask(site, f"HEAD {path} HTTP/1.1\r\n\r\n".encode())).endswith("\r\n\r\n")
    assert (await ask(site, f"GET {path}2 HTTP/1.1\r\n\r\n".encode())).startswith("HTTP/1.1 404 ")


async def test_heads_time_and_connections_are_bounded(site, monkeypatch):
    assert (await ask(site, b"\x16\x03\x01")).startswith("HTTP/1.1 400 ")
    assert (await ask(site, b"GET / HTTP/1.1\r\nA: " + b"a" * 100_000)).startswith("HTTP/1.1 431 ")
    await eventually(lambda: not site.open)
    monkeypatch.setattr(redirect, "MAX_CONNECTIONS", 1)
    silent = asyncio.create_task(ask(site, b""))
    await eventually(lambda: site.open)
    assert (await ask(site, b"GET / HTTP/1.1\r\n\r\n")).startswith("HTTP/1.1 308 ")
    assert await silent == ""
    site.settings = site.settings.model_copy(update={"request_timeout": 0.01})
    assert await ask(site, b"") == ""
    assert site.refusals == {"bad_http": 1, "head_too_large": 1, "max_connections": 1, "timeout": 1}
