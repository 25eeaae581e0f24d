"""A real OpenTelemetry Collector with only OTLP in it, made by its own builder on first use."""

import json
import tempfile
from contextlib import contextmanager
from pathlib import Path

import yaml

from tests.intake.programs import built_by_go, running
from tests.support.services import free_port

VERSION = "v0.165.0"
MODULE = "go.opentelemetry.io/collector"
MANIFEST = {
    "dist": {"name": "otelcol", "output_path": "."},
    "receivers": [{"gomod": f"{MODULE}/receiver/otlpreceiver {VERSION}"}],
    "exporters": [{"gomod": f"{MODULE}/exporter/otlphttpexporter {VERSION}"}],
}


@contextmanager
def collector(settings):
    """`settings` is YAML with an exporter. Yields the address on which it takes OTLP/HTTP."""
    port, config = free_port(), yaml.safe_load(settings)
    pipeline = {"receivers": ["otlp"], "exporters": list(config["exporters"])}
    config["receivers"] = {"otlp": {"protocols": {"http": {"endpoint": f"127.0.0.1:{port}"}}}}
    config["service"] = {
        "pipelines": dict.fromkeys(("metrics", "logs", "traces"), pipeline),
        "telemetry": {"metrics": {"level": "none"}},
    }
    with tempfile.TemporaryDirectory(prefix="collector-") as folder:
        manifest, file = Path(folder, "manifest.yml"), Path(folder, "config.yml")
        manifest.write_text(json.dumps(MANIFEST))
        file.write_text(json.dumps(config))
        builder = f"{MODULE}/cmd/builder@{VERSION}"
        program = built_by_go("otelcol", VERSION, "run", builder, "--config", manifest)
        with running([program, "--config", file], port):
            yield f"127.0.0.1:{port}"
