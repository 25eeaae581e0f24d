"""Every path that the intake serves. A path that is not here reaches no back end."""

import base64
import re
from typing import Literal, NamedTuple
from urllib.parse import quote, unquote

from keepwire.settings.intake import TokenKind

Signal = Literal["metrics", "logs", "traces"]
Format = Literal["remote_write", "text", "jsonline", "bulk", "loki", "otlp"]


class Write(NamedTuple):
    signal: Signal
    format: Format
    target: str  # The back end's path.
    labels: tuple[tuple[str, str], ...] = ()  # From the Pushgateway's path.


class Read(NamedTuple):
    signal: Signal
    target: str
    parameters: frozenset[str]


class Fixed(NamedTuple):
    """An answer that needs no back end."""

    role: TokenKind
    signal: Signal
    body: object


Route = Write | Read | Fixed

REMOTE_WRITE = Write("metrics", "remote_write", "/api/v1/write")
_TEXT = REMOTE_WRITE._replace(format="text")
_OTLP_METRICS = REMOTE_WRITE._replace(format="otlp")
_JSON_LINES = Write("logs", "jsonline", "/insert/jsonline")
_BULK = _JSON_LINES._replace(format="bulk")
_LOKI = Write("logs", "loki", "/insert/loki/api/v1/push")
_OTLP_LOGS = Write("logs", "otlp", "/insert/opentelemetry/v1/logs")
_OTLP_TRACES = Write("traces", "otlp", "/insert/opentelemetry/v1/traces")

WRITES = {
    "/api/v1/write": REMOTE_WRITE,
    "/api/v1/import/prometheus": _TEXT,
    "/v1/metrics": _OTLP_METRICS,
    "/opentelemetry/v1/metrics": _OTLP_METRICS,
    "/insert/jsonline": _JSON_LINES,
    "/logs/jsonline": _JSON_LINES,
    "/_bulk": _BULK,
    "/insert/elasticsearch/_bulk": _BULK,
    "/loki/api/v1/push": _LOKI,
    _LOKI.target: _LOKI,
    "/v1/logs": _OTLP_LOGS,
    _OTLP_LOGS.target: _OTLP_LOGS,
    "/v1/traces": _OTLP_TRACES,
    _OTLP_TRACES.target: _OTLP_TRACES,
}

_MATCH = "match[] start end limit"
_LOGS = "query start end limit extra_filters extra_stream_filters ignore_pipes"
_READS: dict[tuple[Signal, str], dict[str, str]] = {
    ("metrics", "/api/v1/"): {
        "query": "query time step",
        "query_range": "query start end step",
        "series": _MATCH,
        "labels": _MATCH,
        "label/*/values": _MATCH,
        "export": "match[] start end",
        "status/buildinfo": "",
    },
    ("logs", "/select/logsql/"): {
        "query": f"{_LOGS} offset",
        "tail": "query start_offset offset extra_filters extra_stream_filters",
        "hits": f"{_LOGS} step offset field fields_limit",
        "facets": f"{_LOGS} max_values_per_field max_value_len keep_const_fields",
        "stats_query": f"{_LOGS} time",
        "stats_query_range": f"{_LOGS} step offset",
        "streams": _LOGS,
        "stream_ids": _LOGS,
        "field_names": f"{_LOGS} filter",
        "field_values": f"{_LOGS} field filter",
        "stream_field_names": f"{_LOGS} filter",
        "stream_field_values": f"{_LOGS} field filter",
    },
    ("traces", "/select/jaeger/api/"): {
        "services": "",
        "services/*/operations": "",
        "traces": "service operation tags start end minDuration maxDuration limit",
        "traces/*": "",
    },
}
_READ_PATTERNS = [
    (
        re.compile(prefix + path.replace("*", "([^/]+)")),
        Read(signal, prefix + path, frozenset(parameters.split())),
    )
    for (signal, prefix), paths in _READS.items()
    for path, parameters in paths.items()
]


TIME_RANGE = Read("logs", "/select/logsql/query_time_range", frozenset())  # For our own use.

# A true answer to these would show what other tenants have.
_EMPTY = {
    "/api/v1/metadata": Fixed("read", "metrics", {"status": "success", "data": {}}),
    "/api/v1/rules": Fixed("read", "metrics", {"status": "success", "data": {"groups": []}}),
    "/api/v1/query_exemplars": Fixed("read", "metrics", {"status": "success", "data": []}),
    "/select/jaeger/api/dependencies": Fixed("read", "traces", {"data": [], "total": 0, "errors": None}),
}
# What agents ask before they write. A store without templates or pipelines has all that it needs of them.
ELASTICSEARCH_HEADERS = {"X-Elastic-Product": "Elasticsearch"}
_ELASTICSEARCH = "(?:/insert/elasticsearch|/streams/[^/]+)?"
_GREETINGS = {
    "(?:/insert(?:/loki)?)?/ready": {"status": "ready"},
    f"{_ELASTICSEARCH}/?": {"name": "keepwire", "version": {"number": "8.19.0", "build_flavor": "default"}},
    f"{_ELASTICSEARCH}/_(?:cluster|cat)/health": {"status": "green"},
    f"{_ELASTICSEARCH}/_license": {"license": {"uid": "keepwire", "type": "basic", "status": "active"}},
    f"{_ELASTICSEARCH}/_xpack": {"features": {}},
    f"{_ELASTICSEARCH}/_(?:ilm/policy|index_template|template|data_stream|ingest/pipeline)/[^/]+": {},
}
_OTHER_PATTERNS: list[tuple[re.Pattern[str], Route]] = [
    (re.compile(f"{_ELASTICSEARCH}(?:/[^/]+){{0,2}}/_bulk"), _BULK),
    *((re.compile(path), Fixed("write", "logs", body)) for path, body in _GREETINGS.items()),
]
_PUSH = re.compile(r"(?:/api/v1/import/prometheus)?/metrics(/job(?:@base64)?/[^/]+(?:/[^/]+/[^/]+)*)/?")


def find(raw_path: str) -> Route | None:
    """A read's target is rebuilt from the table, with the one name that it may hold quoted afresh."""
    if route := WRITES.get(raw_path) or _EMPTY.get(raw_path):
        return route
    if match := _PUSH.fullmatch(raw_path):
        return _pushed(match[1])
    for pattern, read in _READ_PATTERNS:
        if match := pattern.fullmatch(raw_path):
            name = unquote(match[1]) if match.lastindex else ""
            # A proxy in front of the back end may decode the path and resolve its dots.
            if {".", ".."} & set(re.split(r"[/\\]", name)) or ("/" in name and read.signal == "metrics"):
                return None
            return read._replace(target=read.target.replace("*", quote(name, safe="", errors="replace")))
    return next((other for pattern, other in _OTHER_PATTERNS if pattern.fullmatch(raw_path)), None)


def _pushed(pairs: str) -> Write | None:
    words, labels = [unquote(word) for word in pairs.split("/")[1:]], []
    for name, value in zip(words[::2], words[1::2], strict=True):
        if name.endswith("@base64"):
            try:
                labels.append((name.removesuffix("@base64"), base64.urlsafe_b64decode(f"{value}==").decode()))
            except ValueError:
                return None
        else:
            labels.append((name, value))
    return _TEXT._replace(labels=tuple(labels))
