"""Before it takes any connection over, a new worker proves on a throwaway node that it can serve one."""

import asyncio
import json
import shutil
import socket
import ssl
import tempfile
import time
from pathlib import Path

from keepwire.logs import log
from keepwire.net.http_link import HttpLink
from keepwire.protocol.signing import signed_query
from keepwire.settings.server import Settings
from keepwire.settings.tenancy import App
from keepwire.settings.tls import CertificateFiles
from keepwire.system.errors import UpgradeError
from keepwire.worker.node import Node

_APP = App.load(
    {"id": "self-test", "key": "key", "secret": "secret", "channels": [{"match": "kept", "history": 1}]}
)
_HANDSHAKE = (
    b"GET /app/key?protocol=7 HTTP/1.1\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: a2VlcHdpcmUgdGVzdGluZw==\r\n\r\n"
)
_SUBSCRIBE = b'{"event":"pusher:subscribe","data":{"channel":"plain"}}'
_PATIENCE = 10
_ROOM_FOR_HISTORY = 1024 * 1024


async def self_test(real: Settings) -> None:
    """A full disk is no fault of the new release, and must not keep it out. History then goes untested."""
    run_dir = real.data_dir / "run"
    if shutil.disk_usage(run_dir).free < _ROOM_FOR_HISTORY:
        log.warning("the disk is full, so the self-test leaves history out")
        await _serve_once(real, run_dir / "self-test-absent", ["plain"])
        return
    try:
        folder = tempfile.TemporaryDirectory(dir=run_dir, prefix="self-test-")
    except OSError as error:
        raise UpgradeError(f"the self-test cannot write in {run_dir}: {error.strerror}") from None
    with folder:
        await _serve_once(real, Path(folder.name), ["plain", "kept"])


async def _serve_once(real: Settings, folder: Path, channels: list[str]) -> None:
    present = [each for each in real.certificates if not each.ordered or _is_readable(each)]
    settings = Settings.model_construct(
        data_dir=folder,
        apps=(_APP,),
        send_path=real.send_path,
        poller=real.poller,
        tls_cert=tuple(each.certificate for each in present),
        tls_key=tuple(each.key for each in present),
    )
    node = Node(settings, 0, ())
    await node.open()
    try:
        with _connect(node) as client, _connect(node) as back_end:
            await _expect(client, _HANDSHAKE, b"connection_established")
            await _expect(client, b"\x81%c\0\0\0\0%b" % (0x80 | len(_SUBSCRIBE), _SUBSCRIBE), b"succeeded")
            await _expect(back_end, _publish_request(channels), b"200 OK")
            await _expect(client, b"", b"it works")
        if present:
            await _serve_over_tls(node)
    finally:
        await node.close()


def _is_readable(ordered: CertificateFiles) -> bool:
    """One that is missing or damaged will be ordered again, and must not keep the new release out."""
    from keepwire.net.tls.certificates import Certificate, CertificateError

    try:
        return bool(Certificate.read(ordered))
    except CertificateError:
        return False


async def _serve_over_tls(node: Node) -> None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # The other end is this process.
    try:
        async with asyncio.timeout(_PATIENCE):
            sock = _connect(node, secure=True)
            reader, writer = await asyncio.open_connection(sock=sock, ssl=context, server_hostname="")
            writer.write(_HANDSHAKE)
            await reader.readuntil(b"connection_established")
            writer.transport.abort()
    except (OSError, EOFError) as error:
        raise UpgradeError(f"the self-test could not connect over TLS: {error!r}") from None


def _connect(node: Node, secure: bool = False) -> socket.socket:
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    theirs.setblocking(False)
    if secure and (tls := node.ports.tls):
        tls.accept(node.reactor.streams.open(theirs.detach(), "unix", tls.stream_kind))
    else:
        HttpLink.accept(node.router, node.reactor.streams.open(theirs.detach(), "unix"))
    return ours


def _publish_request(channels: list[str]) -> bytes:
    path = f"/apps/{_APP.id}/events"
    body = json.dumps({"name": "test", "channels": channels, "data": "it works"}).encode()
    query = signed_query("POST", path, body, _APP.key, _APP.secret, time.time())
    return f"POST {path}?{query} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body


async def _expect(sock: socket.socket, request: bytes, wanted: bytes) -> None:
    sock.sendall(request)
    answer = await asyncio.wait_for(asyncio.get_running_loop().sock_recv(sock, 65536), _PATIENCE)
    if wanted not in answer:
        raise UpgradeError(f"the self-test expected {wanted!r}, and got {answer[:300]!r}")
