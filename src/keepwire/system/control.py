"""A control socket: one line of JSON in, one out, for the server's own user and root only.

Whatever goes wrong on the server's side is answered with {"error": "..."}.
"""

import asyncio
import contextlib
import json
import logging
import os
import socket
import time
from collections.abc import Awaitable, Callable
from typing import Any

from keepwire.system.sockets import StrPath, connect_unix, peer_uid

Handler = Callable[[dict[str, Any]], Awaitable[dict[str, Any]]]

MAX_REQUEST_BYTES = 64 * 1024
MAX_ANSWER_BYTES = 64 * 1024 * 1024
MAX_CLIENTS = 32
CLIENT_TIMEOUT = 5.0  # To send the request, and again to take the answer. The handler has no limit.

log = logging.getLogger("keepwire.upgrade")


async def serve_control(listener: socket.socket, handle: Handler) -> None:
    """Answer requests until cancelled. The listener stays open, for the next process perhaps."""
    loop = asyncio.get_running_loop()
    clients: set[asyncio.Task[None]] = set()
    readable = asyncio.Event()
    fd = listener.fileno()
    listener.setblocking(False)
    try:
        while True:
            try:
                client, _ = listener.accept()
            except BlockingIOError:
                readable.clear()
                loop.add_reader(fd, readable.set)
                await readable.wait()
                loop.remove_reader(fd)
                continue
            except OSError as error:
                log.warning("the control socket cannot accept: %s", error)
                await asyncio.sleep(0.5)
                continue
            client.setblocking(False)
            if peer_uid(client) not in (0, os.geteuid()):
                _refuse(client, "only the server's own user and root may control it")
            elif len(clients) >= MAX_CLIENTS:
                _refuse(client, f"the control socket already has {MAX_CLIENTS} clients")
            else:
                task = loop.create_task(_serve_client(client, handle))
                clients.add(task)
                task.add_done_callback(clients.discard)
            await asyncio.sleep(0)
    finally:
        loop.remove_reader(fd)
        try:
            if clients:  # Whoever has been accepted cannot be passed on, so let a quick answer finish.
                await asyncio.wait(clients, timeout=0.2)
        finally:
            for task in clients:
                task.cancel()


def _refuse(client: socket.socket, reason: str) -> None:
    log.warning("refused a control request: %s", reason)
    with client, contextlib.suppress(OSError):
        client.send(_encode({"error": reason}))


async def _serve_client(client: socket.socket, handle: Handler) -> None:
    with client, contextlib.suppress(OSError):
        try:
            async with asyncio.timeout(CLIENT_TIMEOUT):
                request = await _read_request(client)
        except TimeoutError:
            return _refuse(client, f"no request arrived within {CLIENT_TIMEOUT:g} s")
        except (ValueError, RecursionError) as error:
            return _refuse(client, f"bad request: {error}")
        try:
            answer = _encode(await handle(request))
        except Exception as error:
            log.exception("a control request failed")
            answer = _encode({"error": f"{type(error).__name__}: {error}"})
        async with asyncio.timeout(CLIENT_TIMEOUT):
            await asyncio.get_running_loop().sock_sendall(client, answer)
    return None


async def _read_request(client: socket.socket) -> dict[str, Any]:
    line = b""
    while b"\n" not in line and (data := await asyncio.get_running_loop().sock_recv(client, 8192)):
        line += data
        if len(line) > MAX_REQUEST_BYTES:
            raise ValueError(f"longer than {MAX_REQUEST_BYTES} bytes")
    if not line:
        raise ConnectionResetError  # Somebody only checked that we listen.
    return _decode(line)


def ask(path: StrPath, request: dict[str, Any], timeout: float) -> dict[str, Any]:
    """Send one request and wait for its answer. Raises OSError (TimeoutError is one) if none comes."""
    deadline = time.monotonic() + timeout
    with connect_unix(path, timeout) as sock:
        with contextlib.suppress(ConnectionError):  # A refusal may be waiting to be read.
            sock.sendall(_encode_request(request))
        line = bytearray()
        while not line.endswith(b"\n"):
            sock.settimeout(max(deadline - time.monotonic(), 0.001))
            try:
                data = sock.recv(65536)
            except TimeoutError:
                raise TimeoutError(f"{path} gave no answer within {timeout:g} s") from None
            if not data or len(line) > MAX_ANSWER_BYTES:
                raise ConnectionError(f"{path} gave no complete answer")
            line += data
    return _decode_answer(path, bytes(line))


async def ask_async(path: StrPath, request: dict[str, Any]) -> dict[str, Any]:
    """`ask` for an event loop. The caller sets the timeout, and retries if the backlog is full."""
    reader, writer = await asyncio.open_unix_connection(sock=connect_unix(path, 0), limit=MAX_ANSWER_BYTES)
    try:
        writer.write(_encode_request(request))
        line = await reader.readuntil(b"\n")
    except (asyncio.IncompleteReadError, asyncio.LimitOverrunError):
        raise ConnectionError("it gave no complete answer") from None
    finally:
        writer.close()
    return _decode_answer(path, line)


def _encode_request(request: dict[str, Any]) -> bytes:
    """Compact UTF-8, because ASCII escapes could take an event's text over MAX_REQUEST_BYTES."""
    text = json.dumps(request, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace") + b"\n"


def _decode_answer(path: StrPath, line: bytes) -> dict[str, Any]:
    try:
        return _decode(line)
    except ValueError as error:
        raise ConnectionError(f"{path} is not a control socket: {error}") from None


def _encode(message: dict[str, Any]) -> bytes:
    return json.dumps(message).encode() + b"\n"


def _decode(line: bytes) -> dict[str, Any]:
    message = json.loads(line)
    if not isinstance(message, dict):
        raise ValueError("expected a JSON object")
    return message
