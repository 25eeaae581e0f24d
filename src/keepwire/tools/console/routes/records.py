"""Usage by the day, and the log of admin actions."""

from collections.abc import Iterator
from datetime import date
from typing import Annotated

import msgspec
from fastapi import APIRouter, Depends, Query, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from keepwire.tenants import usage, usage_report
from keepwire.tools.console.access import Scope
from keepwire.tools.console.services import Console

router = APIRouter(tags=["usage and the log"])


class DayOfUsage(BaseModel):
    day: date
    account: str | None
    app: str
    amounts: dict[str, int]


class Action(BaseModel):
    id: int
    time: float
    actor: str
    action: str
    target: str
    account: str | None
    detail: str


def _usage(
    account: Scope,
    console: Console,
    app: str | None = None,
    since: date | None = None,
    until: date | None = None,
) -> usage_report.Report:
    return console.registry.usage(account=account, app=app, since=since, until=until)


Report = Annotated[usage_report.Report, Depends(_usage)]


@router.get("/usage", response_model=list[DayOfUsage])
def list_usage(report: Report) -> Response:
    """Oldest first, in UTC days, with both `since` and `until` included."""
    return StreamingResponse(_as_json(report), media_type="application/json")


@router.get("/usage.csv", response_class=Response, responses={200: {"content": {"text/csv": {}}}})
def export_usage(report: Report) -> Response:
    headers = {"Content-Disposition": 'attachment; filename="usage.csv"'}
    return StreamingResponse(usage.as_csv(report, report.metrics), headers=headers, media_type="text/csv")


def _as_json(report: usage_report.Report) -> Iterator[bytes]:
    yield b"["
    for number, batch in enumerate(usage.in_batches(report)):
        yield (b"," if number else b"") + b",".join(msgspec.json.encode(row._asdict()) for row in batch)
    yield b"]"


@router.get("/actions")
def list_actions(
    account: Scope,
    console: Console,
    limit: Annotated[int, Query(gt=0, le=1000)] = 100,
    before: Annotated[int | None, Query(gt=0, lt=2**31)] = None,
) -> list[Action]:
    """Newest first. `before` is the last id of the page before."""
    actions = console.registry.actions(account=account, limit=limit, before=before)
    return [Action(**action._asdict()) for action in actions]
