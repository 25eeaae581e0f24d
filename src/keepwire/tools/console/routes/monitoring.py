"""/up, /stats and /metrics, for programs that watch the server."""

import asyncio

import msgspec
from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse

from keepwire.tools.console import certificates, metrics
from keepwire.tools.console.access import Operator
from keepwire.tools.console.folder_metrics import folder_metrics
from keepwire.tools.console.sampler import Sample
from keepwire.tools.console.services import Console
from keepwire.tools.console.telemetry import intake_metrics
from keepwire.tools.console.workers import Json

router = APIRouter(tags=["monitoring"])


@router.get("/up", response_class=PlainTextResponse)
async def up() -> str:
    """The console is alive. The public port's /up and /ready speak for the workers."""
    return "OK"


@router.get("/stats")
async def stats(_: Operator, console: Console) -> Response:
    """Read after the request arrives. If a worker does not answer: 503, `error`, and null sums."""
    sample = await console.sampler.fresh()
    sums: Json = {"error": sample.error, "totals": None, "apps": None}
    if not sample.error:
        sums = {"totals": {"apps": len(sample.apps), **sample.totals}, "apps": list(sample.apps.values())}
    return as_json(sums | health(sample, console), 503 if sample.error else 200)


@router.get("/metrics", response_class=PlainTextResponse)
async def prometheus_metrics(_: Operator, console: Console) -> Response:
    sample = await console.machine_sampler.fresh()
    order = certificates.order_status(console.settings)
    text = await asyncio.to_thread(metrics.render, sample, _console_status(console), order, console.watch)
    text += await asyncio.to_thread(folder_metrics, console.settings.data_dir)
    text += await intake_metrics(console.settings)
    return Response(text, media_type=metrics.CONTENT_TYPE)


def health(sample: Sample, console: Console) -> Json:
    order = certificates.order_status(console.settings)
    return {
        "acme": order,
        "certificate_warnings": certificates.warnings(sample, order),
        "memory": sample.memory and sample.memory.as_json(),
        "workers": sample.nodes,
        "keeper": sample.keeper,
        "console": _console_status(console),
    }


def as_json(value: object, status: int = 200) -> Response:
    """For figures from workers, which are large and need no checking."""
    return Response(msgspec.json.encode(value), status, media_type="application/json")


def _console_status(console: Console) -> Json:
    sync = console.sync
    return {
        "store_error": sync.problem,
        "store_failures": sync.failures,
        "refusals": dict(console.refusals),
        "key_evictions": console.idempotency_keys.evictions,
    }
