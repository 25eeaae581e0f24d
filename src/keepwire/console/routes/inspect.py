"""A look inside one app: its channels, connections, events and webhooks, gathered from every worker."""

import asyncio
import json
from typing import Annotated

from fastapi import APIRouter, Query, Response
from pydantic import Field

from keepwire.console.access import Name, OwnApp, SignedIn
from keepwire.console.errors import Refused
from keepwire.console.routes.bodies import Body
from keepwire.console.routes.monitoring import as_json
from keepwire.console.services import Console
from keepwire.console.workers import Json, answered
from keepwire.tenants.errors import Invalid, NotFound

router = APIRouter(prefix="/apps/{app_id}", tags=["inside an app"])

_MOST_LISTED = 200
_MOST_SLOW = 20
_LARGEST_REQUEST = 60 * 1024  # A control socket reads 64 KB.

ChannelName = Annotated[str, Query(max_length=500)]


class Event(Body):
    channel: Annotated[str, Field(min_length=1)]
    event: Annotated[str, Field(min_length=1)]
    data: str


@router.get("/channels")
async def list_channels(app: OwnApp, console: Console, prefix: ChannelName = "") -> Response:
    """Up to 200 occupied channels, the busiest first."""
    answers = await _gather(console, "channels", app=app.id, prefix=prefix, limit=_MOST_LISTED)
    channels: dict[str, Json] = {}
    for channel in _chain(answers, "channels"):
        if (first := channels.setdefault(channel["name"], channel)) is not channel:
            first["subscription_count"] += channel["subscription_count"]
    busiest = sorted(channels.values(), key=lambda channel: (-channel["subscription_count"], channel["name"]))
    total = max(len(channels), *(answer["total"] for answer in answers))
    return as_json({"channels": busiest[:_MOST_LISTED], "total": total})


@router.get("/members")
async def list_members(app: OwnApp, console: Console, channel: ChannelName) -> Response:
    """Up to 200 members of a presence channel."""
    answers = await _gather(console, "members", app=app.id, channel=channel, limit=_MOST_LISTED)
    members = list({member["id"]: member for member in _chain(answers, "members")}.values())
    total = max(len(members), *(answer["total"] for answer in answers))
    return as_json({"members": members[:_MOST_LISTED], "total": total})


@router.get("/slowest")
async def list_slowest_connections(app: OwnApp, console: Console) -> Response:
    connections = _chain(await _gather(console, "slowest", app=app.id), "connections")
    connections.sort(key=lambda connection: -connection["queued_bytes"])
    return as_json({"connections": connections[:_MOST_SLOW]})


@router.get("/events")
async def watch_events(
    app: OwnApp, console: Console, after: Annotated[str, Query(max_length=4000)] = ""
) -> Response:
    """The debug console. Poll with the last answer's `next`: workers record only until 5 s after a poll.

    `skipped` counts all the events that were left out under load since the recording began.
    """
    cursors, workers = _parse_cursors(after), console.workers
    names = workers.names()
    asked = (
        workers.ask(name, {"command": "tap", "app": app.id, "after": cursors.get(name, 0)}) for name in names
    )
    answers = list(map(answered, await asyncio.gather(*asked)))
    return as_json(
        {
            "events": sorted(_chain(answers, "events"), key=lambda event: event["time"]),
            "skipped": sum(answer["skipped"] for answer in answers),
            "next": ",".join(f"{name}={answer['next']}" for name, answer in zip(names, answers, strict=True)),
        }
    )


@router.post("/events", status_code=204)
async def send_event(app: OwnApp, body: Event, caller: SignedIn, console: Console) -> None:
    """Publishes as the app's back end would, within the same limits."""
    request = {"command": "publish", "app": app.id, **body.model_dump()}
    if len(json.dumps(request)) > _LARGEST_REQUEST:
        raise Invalid(
            ("data", f"the console sends at most {_LARGEST_REQUEST // 1024} KB; use an SDK for more")
        )
    answer = await console.workers.ask(console.workers.names()[0], request, repeatable=False)
    if "error" in answer and not answer.get("unanswered"):
        raise Refused(422, "publish_refused", answer["error"])
    answered(answer)
    await _record(console, caller, app, "app.publish", f"{body.event} on {body.channel}")


@router.get("/deliveries")
async def list_webhook_deliveries(app: OwnApp, console: Console) -> Response:
    """Recent ones, newest first."""
    deliveries = _chain(await _gather(console, "deliveries", app=app.id), "deliveries")
    return as_json({"deliveries": sorted(deliveries, key=lambda delivery: -delivery["time"])})


@router.post("/deliveries/{delivery}/retry", status_code=204)
async def retry_webhook_delivery(app: OwnApp, delivery: Name, caller: SignedIn, console: Console) -> None:
    answers = await console.workers.ask_all({"command": "deliveries", "app": app.id})
    for name, answer in answers.items():
        for known in answered(answer)["deliveries"]:
            if str(known["id"]) == delivery:
                request = {"command": "retry", "app": app.id, "delivery": known["id"]}
                outcome = await console.workers.ask(name, request, repeatable=False)
                if "error" in outcome and not outcome.get("unanswered"):
                    raise Refused(409, "conflict", outcome["error"])
                answered(outcome)
                return await _record(console, caller, app, "webhook.retry", delivery)
    raise NotFound(f'there is no delivery "{delivery}"; only recent ones are kept')


async def _gather(console: Console, command: str, **fields: object) -> list[Json]:
    return list(map(answered, (await console.workers.ask_all({"command": command, **fields})).values()))


def _chain(answers: list[Json], key: str) -> list[Json]:
    return [item for answer in answers for item in answer[key]]


def _parse_cursors(text: str) -> dict[str, int]:
    try:
        return {name: int(n) for name, _, n in (part.rpartition("=") for part in text.split(",") if part)}
    except ValueError:
        raise Invalid(("after", "expected the `next` of an earlier answer")) from None


async def _record(console: Console, caller: SignedIn, app: OwnApp, action: str, detail: str) -> None:
    record = console.registry.record_action
    await asyncio.to_thread(record, action, app.id, account=app.account, detail=detail, actor=caller.actor)
