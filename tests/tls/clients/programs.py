"""Programs that do the TLS, while the test speaks WebSocket through them."""

import asyncio
import os
import socket
import subprocess
from pathlib import Path

from tests.support.client import RawSocket, handshake
from tests.support.server import APP
from tests.support.services import require
from tests.support.tls import CA_FILE
from tests.support.waiting import PATIENCE
from tests.tls.clients.suites import CHACHA

HERE = Path(__file__).parent


def start(stack, command, env=None, **options):
    process = subprocess.Popen(list(map(str, command)), env=os.environ | (env or {}), **options)
    stack.enter_context(process)
    stack.callback(process.kill)
    return process


async def openssl(stack, taps, folder):
    def command(tap):
        version = ["-tls1_2", "-cipher"] if tap.suite.signature else ["-tls1_3", "-ciphersuites"]
        checks = ["-CAfile", CA_FILE, "-verify_return_error", "-verify_quiet", "-servername", "localhost"]
        connect = ["s_client", "-quiet", "-connect", f"127.0.0.1:{tap.port}"]
        return [require("openssl"), *connect, *checks, *version, tap.suite.openssl_name]

    return [await _through_stdio(stack, command(tap)) for tap in taps]


async def gnutls(stack, taps, folder):
    def command(tap):
        priority = f"NORMAL:-CIPHER-ALL:+{tap.suite.cipher.replace('_', '-')}"
        if tap.suite.signature:
            priority += f":-VERS-TLS1.3:-KX-ALL:+ECDHE-{tap.suite.signature}"
        options = [f"--priority={priority}", f"--x509cafile={CA_FILE}", f"--logfile={folder}/{tap.port}.log"]
        return [require("gnutls-cli"), *options, f"--port={tap.port}", "127.0.0.1"]

    return [await _through_stdio(stack, command(tap)) for tap in taps]


async def node(stack, taps, folder):
    return await _through_relay(stack, [require("node"), HERE / "relay.cjs"], taps, "openssl_name")


async def java(stack, taps, folder):
    command = [require("java"), "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", HERE / "Relay.java"]
    return await _through_relay(stack, command, taps)


async def go(stack, taps, folder):
    build = [require("go"), "build", "-o", folder / "relay", HERE / "relay.go"]
    await asyncio.to_thread(subprocess.run, build, check=True, env=os.environ | {"GOTOOLCHAIN": "local"})
    clients = []
    for tap in taps:
        env = {"GODEBUG": "cpu.aes=off"} if tap.suite == CHACHA else {}  # It then puts ChaCha20 first.
        clients += await _through_relay(stack, [folder / "relay"], [tap], env=env)
    return clients


async def _through_stdio(stack, command):
    ours, theirs = socket.socketpair()
    with theirs:
        start(stack, command, stdin=theirs, stdout=theirs)
    return await _pusher_client(stack, ours)


async def _through_relay(stack, command, taps, naming="name", env=None):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        wanted = [f"{tap.port}={getattr(tap.suite, naming)}" for tap in taps]
        start(stack, [*command, CA_FILE, listener.getsockname()[1], *wanted], env)
        async with asyncio.timeout(3 * PATIENCE):
            accepted = [await asyncio.get_running_loop().sock_accept(listener) for _ in taps]
    return [await _pusher_client(stack, sock) for sock, _ in accepted]


async def _pusher_client(stack, sock):
    stack.enter_context(sock).setblocking(False)
    client = RawSocket(sock)
    await client.write(handshake(APP))
    assert (await client.response()).status == 101
    return await client.established()
