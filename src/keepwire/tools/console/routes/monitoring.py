"""/up, /stats and /metrics, for the callers that the console's front leaves to the dashboard."""

import msgspec
from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse

from keepwire.tools.console.access import Operator
from keepwire.tools.console.exposition import CONTENT_TYPE
from keepwire.tools.console.monitor import stats_of
from keepwire.tools.console.services import Console

router = APIRouter(tags=["monitoring"])


@router.get("/up", response_class=PlainTextResponse)
async def up() -> str:
    """The console is alive. The public port's /up and /ready speak for the workers."""
    return "OK"


@router.get("/stats")
async def stats(_: Operator, console: Console) -> Response:
    """Read after the request arrives. If a worker does not answer: 503, `error`, and null sums."""
    status, body = stats_of(await console.sampler.fresh(), await console.ask("status"), console.settings)
    return Response(body, status, media_type="application/json")


@router.get("/metrics", response_class=PlainTextResponse)
async def prometheus_metrics(_: Operator, console: Console) -> Response:
    return Response(await console.ask("metrics"), media_type=CONTENT_TYPE)


def as_json(value: object, status: int = 200) -> Response:
    """For figures from workers, which are large and need no checking."""
    return Response(msgspec.json.encode(value), status, media_type="application/json")
