"""A bad network between clients and a server on loopback."""

import socket
import threading
import time
from contextlib import suppress


class Proxy:
    """`with Proxy(server.port) as proxy`: clients connect to `proxy.port`. It runs in threads of its own."""

    def __init__(self, target_port):
        self.target_port = target_port
        self.connections = 0
        self.delay = 0  # Seconds, for each piece that goes to a client.
        self.uploaded = bytearray()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._flowing = threading.Event()
        self._flowing.set()
        self._sockets = []
        self._cut_after = None

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()
        self.resume()

    def stall(self):
        """No byte passes, on new connections either, and neither side is told."""
        self._flowing.clear()

    def resume(self):
        self._flowing.set()

    def cut(self):
        """Ends every connection. What a stall was holding is lost."""
        sockets, self._sockets = self._sockets, []
        _shut(sockets)

    def cut_after(self, count):
        """Cuts once, when `count` more bytes have reached the clients."""
        self._cut_after = count

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._link, args=[self._listener.accept()[0]], daemon=True).start()

    def _link(self, client):
        with client, suppress(OSError), socket.create_connection(("127.0.0.1", self.target_port)) as server:
            self._sockets.extend([client, server])
            self.connections += 1
            upload = threading.Thread(target=self._copy, args=[client, server, self._upload], daemon=True)
            upload.start()
            self._copy(server, client, self._download)
            upload.join()

    def _copy(self, source, destination, send):
        with suppress(OSError):
            while (data := source.recv(65536)) and self._flowing.wait():
                send(destination, data)
        self._flowing.wait()
        _shut([source, destination])

    def _upload(self, server, data):
        self.uploaded += data
        server.sendall(data)

    def _download(self, client, data):
        time.sleep(self.delay)
        allowed = self._cut_after
        client.sendall(data[:allowed])
        if allowed is not None and allowed > len(data):
            self._cut_after = allowed - len(data)
        elif allowed is not None:
            self._cut_after = None
            self.cut()


def _shut(sockets):
    for sock in sockets:
        with suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)
