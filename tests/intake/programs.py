"""The real agents and the real nginx, with everything that they touch on loopback."""

import json
import os
import subprocess
import tempfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path

from filelock import FileLock
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.log_exporter import OTLPLogExporter
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import SimpleLogRecordProcessor
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from tests.intake.stores import call
from tests.support.nginx import MAIN, adapted
from tests.support.services import ROOT, free_port, require, wait_for_port
from tests.support.waiting import PATIENCE

BUILD_TIME = 1800  # For a test that may be the first to build. The Collector takes 3.5 minutes of CPU.


def built_by_go(name, version, *arguments):
    """The program that `go ARGUMENTS` leaves in its folder under .tools/, on first use."""
    folder = ROOT / ".tools" / f"{name}-{version}"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / name).exists():
            variables = os.environ | {"GOBIN": str(folder)}
            subprocess.run([require("go"), *arguments], cwd=folder, env=variables, check=True)
    return folder / name


@contextmanager
def running(command, port, **options):
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            wait_for_port(port, process)
            yield process
        finally:
            process.kill()


@contextmanager
def nginx(intake_address, backend_address):
    """Yields the addresses of the shipped file's two sites: the proxy, and the one with auth_request."""
    ports = free_port(), free_port()
    replacements = {
        "listen 443 ssl;\n    server_name intake": f"listen 127.0.0.1:{ports[0]};\n    server_name intake",
        "listen 443 ssl;\n    server_name direct": f"listen 127.0.0.1:{ports[1]};\n    server_name direct",
        "ssl_certificate": "# ssl_certificate",
        "127.0.0.1:6003;": f"{intake_address};",
        **{f"127.0.0.1:{port}/": f"{backend_address}/" for port in (8480, 9428, 10428)},
    }
    with tempfile.TemporaryDirectory(prefix="nginx-") as folder:
        Path(folder, "site.conf").write_text(adapted("nginx/intake.conf", replacements))
        Path(folder, "nginx.conf").write_text(MAIN)
        with running([require("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "error.log"], ports[1]):
            yield [f"127.0.0.1:{port}" for port in ports]


class Target(ThreadingHTTPServer):
    """Something to scrape, whose `tick` rises by one each time, so that a lost sample leaves a hole."""

    def __init__(self):
        self.scrapes, numbers = 0, count(1)

        class Handler(BaseHTTPRequestHandler):
            def do_GET(handler):  # noqa: N805
                self.scrapes = number = next(numbers)
                handler.send_response(200)
                handler.end_headers()
                handler.wfile.write(f"tick {number}\n".encode())

            def log_message(handler, *_):  # noqa: N805
                pass

        super().__init__(("127.0.0.1", 0), Handler)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Agent:
    def __init__(self, port):
        self.address = f"127.0.0.1:{port}"

    def figure(self, name, *labels):
        """The sum of the agent's own metric `name`, over the series that mention every label."""
        lines = call(self.address, "GET", "/metrics").body.decode().splitlines()
        lines = [line for line in lines if line.startswith((f"{name}{{", f"{name} "))]
        return sum(float(line.rpartition(" ")[2]) for line in lines if all(each in line for each in labels))


@contextmanager
def _agent(extra):
    with Target() as target, tempfile.TemporaryDirectory(prefix="agent-") as folder:
        job = {"job_name": "ticks", "static_configs": [{"targets": [f"127.0.0.1:{target.server_port}"]}]}
        config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [job]} | extra
        Path(folder, "config.yml").write_text(json.dumps(config))
        yield Path(folder), free_port()


@contextmanager
def vmagent(*clients):
    with _agent({}) as (folder, port):
        flags = [f"-httpListenAddr=127.0.0.1:{port}", f"-promscrape.config={folder}/config.yml"]
        flags += [f"-remoteWrite.tmpDataPath={folder}/spool", "-remoteWrite.queues=2", "-loggerLevel=FATAL"]
        for client in clients:
            flags += [f"-remoteWrite.url=http://{client.address}/api/v1/write"]
            flags += [f"-remoteWrite.bearerToken={client.token}"]
        with running([require("vmagent"), *flags], port):
            yield Agent(port)


@contextmanager
def prometheus(*clients):
    """Each client's queue is named by its place in `clients`: q0, q1 and so on."""
    writes = [
        {
            "name": f"q{place}",
            "url": f"http://{client.address}/api/v1/write",
            "basic_auth": {"username": "anyone", "password": client.token},
            "queue_config": {"batch_send_deadline": "200ms", "max_backoff": "1s"},
            "metadata_config": {"send": False},
        }
        for place, client in enumerate(clients)
    ]
    with _agent({"remote_write": writes}) as (folder, port):
        flags = [f"--config.file={folder}/config.yml", f"--storage.tsdb.path={folder}/data"]
        flags += [f"--web.listen-address=127.0.0.1:{port}", "--log.level=error"]
        with running([require("prometheus"), *flags], port, stderr=subprocess.DEVNULL):
            yield Agent(port)


def export(app, signal, name, **options):
    """Sends one item with the OpenTelemetry SDK."""
    options = {
        "endpoint": f"http://{app.address}/v1/{signal}",
        "headers": {"Authorization": f"Bearer {app.token}"},
        "compression": Compression.Gzip,
    } | options
    if signal == "traces":
        provider = TracerProvider()
        provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(**options)))
        provider.get_tracer("test").start_span(name).end()
    elif signal == "logs":
        provider = LoggerProvider()
        provider.add_log_record_processor(SimpleLogRecordProcessor(OTLPLogExporter(**options)))
        provider.get_logger("test").emit(body=name)
    else:
        provider = MeterProvider([PeriodicExportingMetricReader(OTLPMetricExporter(**options), float("inf"))])
        provider.get_meter("test").create_histogram(name).record(7, {"route": "/"})
        provider.force_flush(4000 * PATIENCE)
    provider.shutdown()
