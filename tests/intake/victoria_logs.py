"""A real VictoriaLogs, built by Go on first use."""

import json
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from urllib.parse import urlencode

from filelock import FileLock

from tests.intake.programs import running
from tests.intake.stores import call
from tests.support.services import ROOT, free_port, require
from tests.support.waiting import wait_until

VERSION = "v1.52.2"
BUILD_TIME = 900  # A minute on an idle machine. A test that may be the first to need it allows this much.


def program():
    folder = ROOT / ".tools" / f"victoria-logs-{VERSION}"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "victoria-logs").exists():
            package = f"github.com/VictoriaMetrics/VictoriaLogs/app/victoria-logs@{VERSION}"
            subprocess.run(
                [require("go"), "install", package], env=os.environ | {"GOBIN": str(folder)}, check=True
            )
    return folder / "victoria-logs"


class VictoriaLogs:
    def __init__(self, port, process):
        self.address, self.url, self.process = f"127.0.0.1:{port}", f"http://127.0.0.1:{port}", process

    def flush(self):
        assert call(self.address, "POST", "/internal/force_flush").status == 200

    def stored(self, app, query="*"):
        """Asks the store itself, not the intake."""
        self.flush()
        path = f"/select/logsql/query?{urlencode({'query': query})}"
        answer = call(self.address, "GET", path, None, {"AccountID": app.id})
        assert answer.status == 200, answer
        return [json.loads(line) for line in answer.body.splitlines()]

    def wait_for(self, app, query="*", count=1):
        return wait_until(lambda: len(found := self.stored(app, query)) >= count and found)


@contextmanager
def victoria_logs(*flags):
    folder, port = tempfile.mkdtemp(prefix="victoria-logs-"), free_port()
    own = [f"-httpListenAddr=127.0.0.1:{port}", f"-storageDataPath={folder}", "-loggerLevel=ERROR"]
    try:
        with running([program(), *own, "-memory.allowedBytes=256MB", *flags], port) as process:
            yield VictoriaLogs(port, process)
    finally:
        shutil.rmtree(folder)
