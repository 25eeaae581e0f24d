"""The console's routes on a real store and a real port, but without a keeper or workers."""

import asyncio
import socket
import threading
from contextlib import ExitStack
from urllib.parse import quote

import httpx
import uvicorn

from keepwire.settings.server import Settings
from keepwire.tools.console.dashboard import configure
from keepwire.tools.console.monitor import Monitor
from keepwire.tools.console.services import Services
from tests.support.server import ADMIN_TOKEN
from tests.support.waiting import PATIENCE

PASSWORD = "correct horse battery"


def client_of(address, token=None):
    """Its paths lie under /api/v1. `root` is for the others."""
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    base = f"http://{address}/api/v1"
    client = httpx.Client(base_url=base, headers=headers, timeout=PATIENCE, trust_env=False, verify=False)
    client.root = f"http://{address}"
    return client


def ok(response):
    assert response.is_success, f"{response.status_code}: {response.text}"
    return response.json() if response.content else None


def refusal(response):
    return response.status_code, response.json()["cause"]


class Console(ExitStack):
    def __init__(self, folder, **settings):
        super().__init__()
        settings = {"trusted_proxies": ["127.0.0.1"]} | settings
        self.monitor = monitor = Monitor(Settings(data_dir=folder, admin_token=ADMIN_TOKEN, **settings))
        self.services = Services(
            monitor.settings, lambda question: asyncio.run(monitor.answer(question)), monitor.refusals
        )
        self.callback(self.services.registry.close)
        listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.address = f"127.0.0.1:{listener.getsockname()[1]}"
        server = uvicorn.Server(configure(self.services))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        self.callback(thread.join)
        self.callback(setattr, server, "should_exit", True)
        self.operator = self.client(ADMIN_TOKEN)

    def client(self, token=None):
        return self.enter_context(client_of(self.address, token))

    def add_account(self, name, **terms):
        ok(self.operator.post("accounts", json={"name": name, **terms}))
        ok(self.operator.put(f"accounts/{quote(name, safe='')}/password", json={"password": PASSWORD}))

    def sign_in(self, name):
        client = self.client()
        ok(client.post("session", json={"account": name, "password": PASSWORD}))
        client.headers["X-CSRF-Token"] = ok(client.get("session"))["csrf"]
        return client

    def tenant(self, name, **terms):
        self.add_account(name, **terms)
        return self.sign_in(name)
