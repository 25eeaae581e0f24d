"""Runs the real `keepwire serve`. Its methods block: beside live traffic, use asyncio.to_thread."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil
import tomli_w

from tests.support.api import Api, App
from tests.support.waiting import PATIENCE, wait_until

KEEPWIRE = str(Path(sys.executable).with_name("keepwire"))
_NO_CONSOLE = str(Path(__file__).with_name("no_console"))
APP = App.numbered(1)
ADMIN_TOKEN = "the-admin-token-of-the-tests"
DEFAULTS = {
    "port": 0,
    "console_port": 0,
    "admin_token": ADMIN_TOKEN,
    "apps": [APP.config()],
    "drain_delay": 0,
    "drain_window": 0.1,
    "overload_lag": 60,  # A busy test machine is not an overloaded server.
}


class Server:
    """`with Server({"apps": [...]}) as server`. `config` is laid over DEFAULTS, where None removes a key.

    `args` follow `serve`, `command` is the program, `wrapper` goes before it when serving (such as
    ["taskset", "-c", "0"]), and `popen` goes to subprocess.Popen. A `folder` that is given is not deleted.

    `console=False` halves the cost of a start and of an upgrade. Without the console nothing answers on its
    port, changes to the tenant store do not reach a running worker, and usage is not stored.
    """

    def __init__(
        self,
        config=None,
        *,
        console=True,
        folder=None,
        env=None,
        args=(),
        command=(KEEPWIRE,),
        wrapper=(),
        **popen,
    ):
        self._own_folder = folder is None
        self.folder = Path(folder or tempfile.mkdtemp(prefix="keepwire-"))
        self.folder.mkdir(parents=True, exist_ok=True)
        self.data_dir = self.folder / "data"
        self.config_path = self.folder / "keepwire.toml"
        self.log_path = self.folder / "server.log"
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("KEEPWIRE_")}
        self.env["SSL_CERT_FILE"] = os.devnull  # Importing aiohttp parses this file twice.
        self.env |= env or {}
        self.has_console = console
        if not console:
            self.env["PYTHONPATH"] = os.pathsep.join(filter(None, [_NO_CONSOLE, self.env.get("PYTHONPATH")]))
        self.args, self.command, self.wrapper, self._popen = args, command, wrapper, popen
        self.process = self.address = None
        self.config = {}
        self.configure(**DEFAULTS | {"data_dir": str(self.data_dir)} | (config or {}))

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_):
        self.close()

    def configure(self, **changes):
        """Rewrites the file. A running server reads it at the next upgrade."""
        self.config = {name: value for name, value in (self.config | changes).items() if value is not None}
        self.config_path.write_text(tomli_w.dumps(self.config))

    def serve_arguments(self):
        return ["--config", self.config_path, *self.args]

    def spawn(self):
        command = [*self.wrapper, *self.command, "serve", *self.serve_arguments()]
        with self.log_path.open("ab") as log:
            options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "cwd": self.folder}
            self.process = subprocess.Popen(
                list(map(str, command)), env=self.env, start_new_session=True, **options | self._popen
            )

    def start(self):
        """Returns once every child is ready. After `stop` or `kill` it starts again on the same data."""
        self.spawn()
        addresses = self.wait_ready()["addresses"]
        self.addresses = addresses["public"]
        self.address = next(iter(self.addresses), None)
        self.tls_address = addresses.get("tls", [None])[0]
        self.acme_address = addresses.get("acme", [None])[0]
        self.console_address = addresses["console"][0] if self.has_console else None
        return self

    def wait_ready(self):
        def ready():
            assert self.process.poll() is None, f"exited with {self.process.returncode}:\n{self.logs}"
            with suppress(OSError):
                status = self.status()
                return status.get("ready") and status
            return None

        return wait_until(ready, 3 * PATIENCE)

    def stop(self):
        """Sends TERM and returns the exit status."""
        self.process.terminate()
        return self.process.wait(PATIENCE)

    def kill(self):
        """Sends KILL to the keeper and everything that it started."""
        family = []
        if self.process.poll() is None:
            family = psutil.Process(self.process.pid).children(recursive=True)
            self.process.kill()
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        wait_until(lambda: not any(is_alive(process.pid) for process in family))

    def close(self):
        if self.process:
            self.kill()
        if self._own_folder:
            shutil.rmtree(self.folder, ignore_errors=True)

    @property
    def host(self):
        return self.address.rpartition(":")[0]

    @property
    def port(self):
        return int(self.address.rpartition(":")[2])

    @property
    def app(self):
        """The first app of the configuration."""
        entry = self.config["apps"][0]
        return App(str(entry["id"]), entry["key"], entry["secret"])

    def api(self, app=None):
        return Api(self.address, app or self.app, self.config.get("path_prefix", ""))

    @property
    def logs(self):
        return self.log_path.read_text(errors="replace") if self.log_path.exists() else ""

    def log_records(self):
        return [json.loads(line) for line in self.logs.split("\n")[:-1] if line.startswith('{"')]

    def status(self):
        return self._ask("control.sock", {"command": "status"})

    def child_pid(self, name):
        return next(child["pid"] for child in self.status()["children"] if child["name"].startswith(name))

    @property
    def worker_pid(self):
        return self.child_pid("worker")

    def ask_worker(self, command, worker=0, **fields):
        return self._ask(f"worker-{worker}.sock", {"command": command, **fields})

    def worker_stats(self, worker=0):
        return self.ask_worker("stats", worker)

    def _ask(self, name, request):
        folder = os.open(self.data_dir / "run", os.O_RDONLY)  # The whole path may not fit an address.
        try:
            with socket.socket(socket.AF_UNIX) as sock, sock.makefile("rb") as answer:
                sock.settimeout(PATIENCE)
                sock.connect(f"/proc/self/fd/{folder}/{name}")
                sock.sendall(json.dumps(request).encode() + b"\n")
                line = answer.readline()
        finally:
            os.close(folder)
        if not line:
            raise ConnectionError(f"{name} gave no answer")
        return json.loads(line)

    def console_get(self, path):
        """The text of a console route, asked for with the admin token."""
        headers = {"Authorization": f"Bearer {self.config['admin_token']}"}
        request = urllib.request.Request(f"http://{self.console_address}{path}", headers=headers)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(request, timeout=PATIENCE) as response:
            return response.read().decode()

    def stats(self):
        """The console's /stats."""
        return json.loads(self.console_get("/stats"))

    def cli(self, *args, check=True, input=None):
        """Runs `keepwire ARGS` against this server's data folder."""
        result = subprocess.run(
            [*self.command, *map(str, args)],
            env=self.env | {"KEEPWIRE_DATA_DIR": str(self.data_dir)},
            cwd=self.folder,
            input=input or "",
            capture_output=True,
            text=True,
            timeout=4 * PATIENCE,
        )
        assert not (check and result.returncode), f"keepwire {args}:\n{result.stdout}{result.stderr}"
        return result

    def upgrade(self):
        return json.loads(self.cli("upgrade", "--json").stdout)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
