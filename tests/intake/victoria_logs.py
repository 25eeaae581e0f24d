"""A real VictoriaLogs, built by Go on first use."""

import json
import shutil
import tempfile
from contextlib import contextmanager
from urllib.parse import urlencode

from tests.intake.programs import built_by_go, running
from tests.intake.stores import call
from tests.support.services import free_port
from tests.support.waiting import wait_until

VERSION = "v1.52.2"


def program():
    package = f"github.com/VictoriaMetrics/VictoriaLogs/app/victoria-logs@{VERSION}"
    return built_by_go("victoria-logs", VERSION, "install", package)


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
