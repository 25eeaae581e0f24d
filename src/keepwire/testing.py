"""For an app's own tests: `pytest_plugins = ["keepwire.testing"]`. See docs/testing.md."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import pytest
import requests
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

__all__ = ["Client", "Event", "Server", "keepwire", "keepwire_config", "keepwire_server"]

_TIMEOUT = 10.0


class Event(NamedTuple):
    channel: str | None
    event: str
    data: Any  # Parsed, if it is JSON.


class Server:
    """`keepwire serve --ephemeral`, until it is closed. `config` is a TOML file."""

    def __init__(self, config: str | Path | None = None) -> None:
        command = [sys.executable, "-m", "keepwire", "serve", "--ephemeral"]
        command += [f"--config={config}"] if config else []
        env = {name: value for name, value in os.environ.items() if not name.startswith("KEEPWIRE_")}
        self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, env=env)
        assert self._process.stdout
        with self._process.stdout as output:
            line = output.readline()
        if not line:
            raise RuntimeError(f"keepwire exited with {self._process.wait()}; its standard error says why")
        facts = json.loads(line)
        self.url: str = facts["url"]
        self.host: str = facts["host"]
        self.port: int = facts["port"]
        self.app_id: str = facts["app_id"]
        self.key: str = facts["key"]
        self.secret: str = facts["secret"]
        self.control_url: str = facts["control_url"]
        self._clients = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def published(self, channel: str | None = None, event: str | None = None) -> list[Event]:
        """Since the last reset, oldest first, client events too."""
        return [Event(**each) for each in self._ask("GET", "published", channel=channel, event=event)]

    def connect(self, user: str | int | None = None, info: Any = None) -> "Client":
        """With a `user`, it has signed in and may join any channel. Other members see `info`."""
        client = Client(self, user, info)
        self._clients.callback(client.close)
        return client

    def drop(self, socket_id: str | None = None, *, user: str | int | None = None) -> None:
        """Cuts that socket, or that user's, or else all of them, as a network would."""
        self._ask("POST", "drop", socket_id=socket_id, user=user)

    def reset(self) -> None:
        """Cuts every connection, and forgets events, history, caches and rates. Addresses and keys stay."""
        self._ask("POST", "reset")
        self._clients.close()

    def close(self) -> None:
        self._process.terminate()
        self._process.wait()
        self._clients.close()

    def _ask(self, method: str, route: str, form: dict[str, str] | None = None, **query: Any) -> Any:
        with requests.Session() as session:
            session.trust_env = False  # No proxy.
            answer = session.request(method, f"{self.control_url}/{route}", query, form, timeout=_TIMEOUT)
        if not answer.ok:
            raise RuntimeError(answer.text)
        return answer.json()


class Client:
    """One WebSocket, from `Server.connect`. It does not reconnect.

    A refusal raises RuntimeError, a closed socket ConnectionError, and a wait in vain TimeoutError.
    """

    def __init__(self, server: Server, user: str | int | None, info: Any) -> None:
        self._server, self._user, self._info = server, user, json.dumps({} if info is None else info)
        self._unread: list[Event] = []
        self._stack = ExitStack()
        url = f"ws{server.url.removeprefix('http')}/app/{server.key}?protocol=7"
        self._socket = self._stack.enter_context(connect(url, proxy=None, max_size=None, max_queue=None))
        self.socket_id: str = self.receive("pusher:connection_established").data["socket_id"]
        if user is not None:
            self._send("pusher:signin", self._authorize())
            self.receive("pusher:signin_success")
            self.subscribe(f"#server-to-user-{user}")

    def subscribe(self, channel: str, **fields: Any) -> Any:
        """Returns the acknowledgement's data. `fields` may be `rewind`, or the app's own auth."""
        if self._user is not None and "auth" not in fields and channel.startswith(("private-", "presence-")):
            fields |= self._authorize(channel_name=channel)
        self._send("pusher:subscribe", {"channel": channel, **fields})
        return self.receive("pusher:subscription_succeeded").data

    def trigger(self, channel: str, event: str, data: Any) -> None:
        """Sends a client event."""
        self._send(event, data, channel=channel)

    def receive(self, event: str | None = None, timeout: float = _TIMEOUT) -> Event:
        """The oldest unread event of that name, or else of any name that is not Pusher's own."""
        deadline, looked = time.monotonic() + timeout, 0
        while True:
            if looked == len(self._unread):
                try:
                    self._unread.append(self._read(deadline))
                except TimeoutError:
                    others = [each.event for each in self._unread]
                    raise TimeoutError(f"no {event or 'event'} in {timeout:g} s; unread: {others}") from None
            name = self._unread[looked].event
            if name == event or (event is None and not name.startswith("pusher:")):
                return self._unread.pop(looked)
            looked += 1

    def close(self) -> None:
        self._stack.close()

    def _authorize(self, **form: str) -> Any:
        form["socket_id"] = self.socket_id
        return self._server._ask("POST", "auth", form, user=self._user, info=self._info)

    def _send(self, event: str, data: Any, **fields: str) -> None:
        try:
            self._socket.send(json.dumps({"event": event, "data": data, **fields}))
        except ConnectionClosed as closed:
            raise ConnectionError(f"the socket has closed: {closed}") from None

    def _read(self, deadline: float) -> Event:
        try:
            message = json.loads(self._socket.recv(max(0, deadline - time.monotonic())))
        except ConnectionClosed as closed:
            raise ConnectionError(f"the socket has closed: {closed}") from None
        name, data = message["event"].replace("pusher_internal:", "pusher:", 1), message.get("data")
        with suppress(TypeError, ValueError):
            data = json.loads(data)
        if name == "pusher:error":
            raise RuntimeError(data["message"])
        return Event(message.get("channel"), name, data)


@pytest.fixture(scope="session")
def keepwire_config() -> str | Path | None:
    """Override it to name a configuration file."""
    return None


@pytest.fixture(scope="session")
def keepwire_server(keepwire_config: str | Path | None) -> Iterator[Server]:
    with Server(keepwire_config) as server:
        yield server


@pytest.fixture
def keepwire(keepwire_server: Server) -> Server:
    """The session's server, just reset."""
    keepwire_server.reset()
    return keepwire_server
