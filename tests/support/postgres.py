"""A real PostgreSQL on loopback. Import the fixtures `postgres` and `database_url` into a conftest."""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

import psycopg
import pytest

from tests.support.services import free_port, require
from tests.support.waiting import PATIENCE, wait_until


class Postgres:
    """`with Postgres() as server`. After `stop`, `start` brings the same data back on the same port."""

    def __enter__(self):
        initdb = require("initdb")
        self.folder = Path(tempfile.mkdtemp(prefix="keepwire-postgres-"))
        self.port = free_port()
        self.process = None
        self._options = {"cwd": self.folder}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            self._options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        command = [
            initdb,
            "-D",
            "data",
            "-U",
            "keepwire",
            "-A",
            "trust",
            "-E",
            "UTF8",
            "--no-locale",
            "--no-sync",
        ]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **self._options)
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        if self.process:
            return
        command = [require("postgres"), "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-F"]
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen([*command, "-B", "16MB"], stdout=log, stderr=log, **self._options)
        wait_until(self._answers, 3 * PATIENCE)

    def stop(self):
        if self.process:
            self.process.send_signal(signal.SIGINT)  # Its "fast" shutdown, which ends open sessions.
            self.process.wait(PATIENCE)
            self.process = None

    def url(self, database="postgres"):
        return f"postgresql://keepwire:not-checked@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        """The URL of an empty database."""
        name = f"test_{uuid.uuid4().hex}"
        with psycopg.connect(self.url(), autocommit=True) as db:
            db.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def _answers(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        with suppress(psycopg.OperationalError), psycopg.connect(self.url()):
            return True
        return False


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def database_url(postgres):
    """An empty database. The test may stop the server."""
    postgres.start()
    return postgres.new_database()
