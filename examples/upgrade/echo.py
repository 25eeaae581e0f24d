"""A line echo server whose connections survive upgrades, half-read lines and unsent bytes included.

    python echo.py 7000 /tmp/echo.sock
    nc 127.0.0.1 7000
    python -m keepwire.upgrade upgrade /tmp/echo.sock

It keeps its own buffers, because an asyncio transport will not give back its unsent bytes.
"""

import argparse
import asyncio
import contextlib
import json
import logging
import os
import socket

from keepwire.upgrade import AsyncUpgrader, Hooks, Snapshot

MAX_LINE = 64 * 1024


class Client:
    def __init__(self, clients: set["Client"], sock: socket.socket, unread: bytes, unsent: bytes) -> None:
        self.clients, self.sock, self.unread, self.unsent = clients, sock, unread, unsent
        self.loop = asyncio.get_running_loop()
        clients.add(self)
        self.watch()

    def watch(self) -> None:
        """Read only when nothing is unsent, so that a slow reader costs no more than one buffer."""
        if self.unsent:
            self.loop.remove_reader(self.sock.fileno())
            self.loop.add_writer(self.sock.fileno(), self.step)
        else:
            self.loop.remove_writer(self.sock.fileno())
            self.loop.add_reader(self.sock.fileno(), self.step)

    def step(self) -> None:
        try:
            if not self.unsent:
                data = self.sock.recv(MAX_LINE)
                lines, newline, self.unread = (self.unread + data).rpartition(b"\n")
                self.unsent = lines + newline
                if not data or len(self.unread) > MAX_LINE:
                    self.hang_up()
                    return
            self.unsent = self.unsent[self.sock.send(self.unsent) :]
        except BlockingIOError:
            pass
        except OSError:
            self.hang_up()
            return
        self.watch()

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self.sock.shutdown(socket.SHUT_RDWR)  # The old process may not have closed its copy yet.
        self.forget()

    def forget(self) -> None:
        """Close this process's copy, which the peer cannot notice while another exists."""
        self.loop.remove_reader(self.sock.fileno())
        self.loop.remove_writer(self.sock.fileno())
        self.sock.close()
        self.clients.remove(self)


class Echo(Hooks):
    def __init__(self) -> None:
        self.clients: set[Client] = set()

    def save(self, format: int) -> Snapshot:
        clients = list(self.clients)
        buffers = [{"unread": client.unread.hex(), "unsent": client.unsent.hex()} for client in clients]
        return Snapshot(json.dumps(buffers).encode(), [client.sock for client in clients])

    def restore(self, snapshot: Snapshot, format: int) -> None:
        for sock, buffers in zip(snapshot.sockets, json.loads(snapshot.state), strict=True):
            Client(self.clients, sock, bytes.fromhex(buffers["unread"]), bytes.fromhex(buffers["unsent"]))

    def release(self) -> None:
        for client in list(self.clients):
            client.forget()


async def serve(port: int, control_socket: str, echo: Echo, **options: float) -> None:
    async with AsyncUpgrader(control_socket=control_socket, **options) as upgrader:
        listener = upgrader.listen_tcp("127.0.0.1", port)
        upgrader.ready(echo)
        print(f"process {os.getpid()} serves port {listener.getsockname()[1]}", flush=True)
        async for sock, _ in upgrader.accept(listener):
            Client(echo.clients, sock, b"", b"")
        for client in list(echo.clients):  # None are left after an upgrade.
            client.hang_up()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A line echo server that keeps its connections.")
    parser.add_argument("port", type=int)
    parser.add_argument("control_socket")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO)
    asyncio.run(serve(arguments.port, arguments.control_socket, Echo()))
