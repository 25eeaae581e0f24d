"""A server with its intake on, and its apps as agents and Grafana see them."""

import asyncio
import threading
from concurrent.futures import Future
from contextlib import contextmanager
from itertools import count
from urllib.parse import urlencode

import tomli_w

from keepwire.settings.sources import load
from keepwire.system.sockets import bind_tcp
from keepwire.tools.intake.service import Service
from tests.intake.formats import REMOTE_WRITE, snappy
from tests.intake.stores import call
from tests.support.server import Server
from tests.support.waiting import PATIENCE

_numbers = count(1000)


def app(**settings):
    """An entry for [[apps]] with an id of its own, whose tokens are write-ID and read-ID."""
    name = settings.pop("id", None) or str(next(_numbers))
    tokens = {"intake_tokens": [f"write-{name}"], "read_tokens": [f"read-{name}"]}
    return {"id": name, "key": f"key-{next(_numbers)}", "secret": "secret", **tokens, **settings}


@contextmanager
def intake_in_thread(folder, config):
    """Yields the address and the service of an intake in this process, where a test can arrange faults."""
    (folder / "data/run").mkdir(parents=True)  # With no list of stored tenants in it.
    (folder / "keepwire.toml").write_text(tomli_w.dumps({"data_dir": "data"} | config))
    settings, listener = load(folder / "keepwire.toml", environ={}), bind_tcp("127.0.0.1", 0)
    address, started, done = f"127.0.0.1:{listener.getsockname()[1]}", Future(), threading.Event()

    async def serve():
        service = Service(settings, settings.intake, None)
        await service.start([listener])
        started.set_result(service)
        await asyncio.to_thread(done.wait)
        await service.stop()

    thread = threading.Thread(target=asyncio.run, args=(serve(),))
    thread.start()
    try:
        yield address, started.result(PATIENCE)
    finally:
        done.set()
        thread.join()


class IntakeServer(Server):
    """`apps` maps names to settings, and `server["name"]` is that app's client."""

    def __init__(self, intake, apps, config=None, **options):
        self._apps = {name: app(**settings) for name, settings in apps.items()}
        config = {"apps": list(self._apps.values()), "intake": {"port": 0} | intake} | (config or {})
        super().__init__(config, **options)

    def start(self):
        super().start()
        self.intake_address = self.status()["addresses"]["intake"][0]
        return self

    def __getitem__(self, name):
        return Client(self, self._apps[name]["id"])

    def ask_intake(self, command, **fields):
        return self._ask("intake.sock", {"command": command, **fields})


class Client:
    def __init__(self, server, app_id, token=None, address=None):
        self.server, self.id = server, app_id
        self.address = address or server.intake_address
        self.token = token or f"write-{app_id}"
        self.place = f"{app_id}:0"
        self.selector = f'{{kw_tenant="{app_id}"}}'

    def through(self, address):
        return Client(self.server, self.id, self.token, address)

    def with_token(self, token):
        return Client(self.server, self.id, token, self.address)

    def post(self, path, body, headers=None):
        return call(
            self.address, "POST", path, body, {"Authorization": f"Bearer {self.token}"} | (headers or {})
        )

    def get(self, path):
        return call(self.address, "GET", path, None, {"Authorization": f"Bearer {self.token}"})

    def head(self, path):
        return call(self.address, "HEAD", path, None, {"Authorization": f"Bearer {self.token}"})

    def send(self, path, name):
        return self.post(path.url, path.body(name), path.headers)

    def write(self, *series):
        return self.post("/api/v1/write", snappy(b"".join(series)), REMOTE_WRITE)

    def left_out(self, *series):
        answer = self.write(*series)
        assert answer.status == 204, answer
        return answer.headers["X-Keepwire-Left-Out"]

    def read(self, path, parameters=(), form=None, headers=None):
        headers = {"Authorization": f"Bearer read-{self.id}"} | (headers or {})
        method, body = ("POST", urlencode(form)) if form else ("GET", None)
        return call(self.address, method, f"{path}?{urlencode(parameters)}", body, headers)

    def report(self):
        return self.server.ask_intake("app", app=self.id)
