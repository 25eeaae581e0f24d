"""The back ends: a real VictoriaMetrics, and a strict mock that shows what is sent and fails on demand."""

import gzip
import http.client
import json
import re
import shutil
import subprocess
import tempfile
import threading
from collections import defaultdict
from collections.abc import Sized
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlencode, urlsplit

import cramjam
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.services import free_port, require, wait_for_port
from tests.support.waiting import PATIENCE, wait_until


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def cause(self):
        return self.headers["X-Keepwire-Cause"]

    def json(self):
        return json.loads(self.body)


def exchange(connection, method, path, body=None, headers=None):
    connection.request(method, path, body, headers or {})
    response = connection.getresponse()
    return Answer(response.status, response.headers, response.read())


def call(address, method, path, body=None, headers=None):
    connection = http.client.HTTPConnection(address, timeout=PATIENCE)
    try:
        return exchange(connection, method, path, body, headers)
    finally:
        connection.close()


class VictoriaMetrics:
    def __init__(self, *flags):
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"http://{self.address}"
        self._folder = tempfile.mkdtemp(prefix="victoria-")
        self._flags = flags

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self._folder)

    def start(self):
        flags = [f"-httpListenAddr={self.address}", f"-storageDataPath={self._folder}", "-loggerLevel=ERROR"]
        flags += ["-memory.allowedBytes=128MB", "-search.latencyOffset=1ms", "-search.disableCache"]
        self.process = subprocess.Popen([require("victoria-metrics"), *flags, *self._flags])
        wait_for_port(self.port, self.process)

    def stop(self):
        self.process.terminate()
        self.process.wait(PATIENCE)

    def export(self, selector):
        """Everything that matches, whoever's it is."""
        call(self.address, "GET", "/internal/force_flush")
        answer = call(self.address, "GET", f"/api/v1/export?{urlencode({'match[]': selector})}")
        return [json.loads(line) for line in answer.body.splitlines()]

    def wait_for(self, selector, count=1):
        return wait_until(lambda: len(found := self.export(selector)) >= count and found)


class Seen(NamedTuple):
    path: str
    parameters: dict
    headers: http.client.HTTPMessage
    body: bytes


class MockStore(ThreadingHTTPServer):
    """VictoriaLogs, VictoriaTraces, vminsert and vmselect, answering as the real ones do.

    A request without its tenant, with a client's credentials, or that would crash them, is a fault.
    """

    daemon_threads = True
    request_queue_size = 512

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.address}"
        self.stored = defaultdict(list)  # By (signal, "account:project").
        self.seen, self.faults = [], []
        self.flags = ""
        self.failure = None  # A status and a text to answer with.
        self.open = threading.Event()  # While it is clear, requests wait.
        self.open.set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.open.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        pass  # The intake hangs up when its patience ends.

    def answer(self, method, seen):
        path = seen.path
        assert not {"authorization", "cookie", "vl-debug"} & {name.lower() for name in seen.headers}
        assert "debug" not in seen.parameters
        if found := re.fullmatch(r"/(insert|select)/(\d+:\d+)(?:/prometheus|/opentelemetry)(/.+)", path):
            return self._metrics(*found.groups(), seen)
        account, project = seen.headers.get_all("AccountID"), seen.headers.get_all("ProjectID")
        assert len(account) == len(project) == 1 and max(int(account[0]), int(project[0])) < 2**32
        tenant = f"{account[0]}:{project[0]}"
        if path.startswith("/delete/"):
            return 400, "unsupported path requested"
        if path.startswith("/insert/"):
            assert method == "POST"
            return self._insert(tenant, seen)
        return self._select(tenant, seen)

    def _metrics(self, side, tenant, path, seen):
        assert "extra_label" not in seen.parameters
        if side == "select":
            return 200, json.dumps({"status": "success", "data": len(self.stored["metrics", tenant])})
        if path == "/api/v1/write":
            self.stored["metrics", tenant].append(bytes(cramjam.snappy.decompress_raw(seen.body)))
        elif path == "/api/v1/import/prometheus":
            self.stored["metrics", tenant].append(seen.body.decode())
        elif path == "/v1/metrics":
            self.stored["metrics", tenant].append(ExportMetricsServiceRequest.FromString(seen.body))
            return 200, ""
        else:
            return 400, "unsupported path requested"
        return 204, ""

    def _insert(self, tenant, seen):
        encoding = seen.headers["Content-Encoding"]
        unpack = {None: bytes, "gzip": gzip.decompress, "zstd": cramjam.zstd.decompress}.get(encoding)
        body = bytes(unpack(seen.body)) if unpack else b""
        if not unpack:
            return 400, "unsupported encoding"
        if seen.path == "/insert/jsonline":
            self.stored["logs", tenant] += [json.loads(line) for line in body.splitlines()]
        elif seen.headers["Content-Type"] != "application/x-protobuf":
            return 400, "json encoding isn't supported"
        elif seen.path == "/insert/opentelemetry/v1/logs":
            for group in ExportLogsServiceRequest.FromString(body).resource_logs:
                records = [record for scope in group.scope_logs for record in scope.log_records]
                self.stored["logs", tenant] += [{"_msg": record.body.string_value} for record in records]
        elif seen.path == "/insert/opentelemetry/v1/traces":
            for group in ExportTraceServiceRequest.FromString(body).resource_spans:
                assert not _lacks_a_value(group)
                self.stored["traces", tenant] += [span for scope in group.scope_spans for span in scope.spans]
        else:
            return 400, "unsupported path requested"
        return 200, ""

    def _select(self, tenant, seen):
        spans, path = self.stored["traces", tenant], seen.path.removeprefix("/select/jaeger/api/")
        if seen.path.startswith("/select/logsql/"):
            if "query" not in seen.parameters:
                return 400, "`query` arg cannot be empty"
            return 200, "".join(json.dumps(entry) + "\n" for entry in self.stored["logs", tenant])
        if path == "traces":
            assert not seen.body and int(seen.parameters["start"][0]) <= int(seen.parameters["end"][0])
            assert int(seen.parameters.get("limit", [0])[0]) >= 0
            if "service" not in seen.parameters:
                return 400, "service name is required"
        elif path.startswith("traces/"):
            spans = [span for span in spans if span.trace_id.hex() == path[len("traces/") :]]
        elif not re.fullmatch(r"services(/.+/operations)?", path):
            return 400, "unsupported path requested"
        return 200, json.dumps({"data": [span.name for span in spans]})


def _lacks_a_value(message):
    if message.DESCRIPTOR.name == "KeyValue" and not message.HasField("value"):
        return True
    parts = [part for field, part in message.ListFields() if field.message_type]
    return any(
        _lacks_a_value(each) for part in parts for each in (part if isinstance(part, Sized) else [part])
    )


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        store, url = self.server, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if url.path == "/metrics":
            return self._send(200, f"vm_app_start_timestamp 1\n{store.flags}")
        is_form = url.path.startswith("/select/") and self.command == "POST"
        parameters = parse_qs(f"{body.decode() if is_form else ''}&{url.query}")
        store.seen.append(seen := Seen(unquote(url.path), parameters, self.headers, body))
        store.open.wait()
        try:
            return self._send(*store.failure or store.answer(self.command, seen))
        except (DecodeError, cramjam.DecompressionError, ValueError, gzip.BadGzipFile):
            return self._send(
                400, f'remoteAddr: "127.0.0.1:1"; requestURI: {self.path}; cannot parse the body'
            )
        except (AssertionError, KeyError, TypeError):
            store.faults.append(seen)
            return self._send(500, "the mock does not allow that")

    def do_POST(self):
        self.do_GET()

    def _send(self, status, text):
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json" if text.startswith("{") else "text/plain")
            self.send_header("Content-Length", str(len(text.encode())))
            self.end_headers()
            self.wfile.write(text.encode())

    def log_message(self, *_):
        pass
