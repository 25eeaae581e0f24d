"""Every path that the intake serves. A path that is not here reaches no back end."""

import re
from typing import Literal, NamedTuple
from urllib.parse import quote, unquote

Signal = Literal["metrics", "logs", "traces"]
Format = Literal["remote_write", "text", "jsonline", "otlp"]


class Write(NamedTuple):
    signal: Signal
    format: Format
    target: str  # The back end's path.


class Read(NamedTuple):
    signal: Signal
    target: str
    parameters: frozenset[str]


REMOTE_WRITE = Write("metrics", "remote_write", "/api/v1/write")
_TEXT = REMOTE_WRITE._replace(format="text")
_OTLP_METRICS = REMOTE_WRITE._replace(format="otlp")
_JSON_LINES = Write("logs", "jsonline", "/insert/jsonline")
_OTLP_LOGS = Write("logs", "otlp", "/insert/opentelemetry/v1/logs")
_OTLP_TRACES = Write("traces", "otlp", "/insert/opentelemetry/v1/traces")

WRITES = {
    "/api/v1/write": REMOTE_WRITE,
    "/api/v1/import/prometheus": _TEXT,
    "/v1/metrics": _OTLP_METRICS,
    "/opentelemetry/v1/metrics": _OTLP_METRICS,
    "/insert/jsonline": _JSON_LINES,
    "/logs/jsonline": _JSON_LINES,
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


def find(raw_path: str) -> Write | Read | None:
    """A read's target is rebuilt from the table, with the one name that it may hold quoted afresh."""
    if route := WRITES.get(raw_path):
        return route
    for pattern, read in _READ_PATTERNS:
        if match := pattern.fullmatch(raw_path):
            name = unquote(match[1]) if match.lastindex else ""
            # A proxy in front of the back end may decode the path and resolve its dots.
            if {".", ".."} & set(re.split(r"[/\\]", name)) or ("/" in name and read.signal == "metrics"):
                return None
            return read._replace(target=read.target.replace("*", quote(name, safe="", errors="replace")))
    return None
