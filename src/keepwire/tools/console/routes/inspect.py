"""A look inside one app: its channels, connections, events and webhooks."""

import asyncio
import json
from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Query, Response
from pydantic import Field

from keepwire.limits.rate import Check, Rate
from keepwire.tenants.errors import Invalid, NotFound
from keepwire.tenants.idempotency import current_claim
from keepwire.tools.console.access import Name, OwnApp, SignedIn
from keepwire.tools.console.errors import Refused
from keepwire.tools.console.routes.bodies import Body
from keepwire.tools.console.routes.monitoring import as_json
from keepwire.tools.console.services import Console
from keepwire.tools.console.trace import MOST_LISTED, search_trace
from keepwire.tools.console.workers import Json, answered

router = APIRouter(prefix="/apps/{app_id}", tags=["inside an app"])

_MOST_SLOW = 20
_SEND_RATE = Rate(60, 60)  # The worker applies no publish_rate to these.
_LARGEST_REQUEST = 60 * 1024  # A control socket reads 64 KB.
_EVENTS_A_PAGE = 50

Word = Annotated[str, Query(max_length=500)]
Kinds = Annotated[tuple[Literal["event", "duplicate", "refusal", "loss", "close"], ...], Query()]


class Event(Body):
    # With any bound, half a character is refused as well.
    channel: Annotated[str, Field(min_length=1)]
    event: Annotated[str, Field(min_length=1)]
    data: Annotated[str, Field(min_length=0)]


@router.get("/channels")
async def list_channels(app: OwnApp, console: Console, prefix: Word = "", search: Word = "") -> Response:
    """Up to 200 occupied channels, the busiest first. `search` may be anywhere in the name, in any case."""
    return as_json(await _look_up(console, app, "channels", prefix=prefix, search=search))


@router.get("/members")
async def list_members(
    app: OwnApp, console: Console, channel: Word, search: Word = "", after: Word = ""
) -> Response:
    """200 members of a presence channel, by id. `after` is the `next` of the page before.

    `info_text` is `info` as text, for readers that would round its numbers.
    """
    answer = await _look_up(console, app, "members", channel=channel, search=search, after=after)
    for member in answer["members"]:
        if "info_text" in member:  # A worker of 0.1.0 gives `info`.
            member["info"] = msgspec.Raw(member["info_text"])
    return as_json(answer)


@router.get("/history")
async def list_history(
    app: OwnApp, console: Console, channel: Word, before: Annotated[int | None, Query(gt=0, le=2**53)] = None
) -> Response:
    """50 events of a channel, newest first. `before` is the `next` of the page before.

    `data` is cut after 10,000 characters, and `length` is that of the whole.
    """
    return as_json(
        await _look_up(console, app, "history", channel=channel, before=before, limit=_EVENTS_A_PAGE)
    )


@router.get("/sockets")
async def list_sockets_of_user(app: OwnApp, console: Console, user: Word) -> Response:
    """Up to 200 that have signed in as the user, or are that member of a presence channel."""
    request = {"command": "sockets", "app": app.identity, "user": user, "limit": MOST_LISTED}
    answers = {name: answered(answer) for name, answer in (await console.workers.ask_all(request)).items()}
    sockets = [each | {"worker": name} for name, answer in answers.items() for each in answer["sockets"]]
    return as_json(
        {"sockets": sockets[:MOST_LISTED], "total": sum(answer["total"] for answer in answers.values())}
    )


@router.get("/trace")
async def read_trace(
    app: OwnApp, console: Console, channel: Word = "", user: Word = "", socket: Word = "", kind: Kinds = ()
) -> Response:
    """Up to 200 recent events, refusals and closes, newest first. `channel` may be any part of a name.

    `skipped` counts what was left out under load.
    """
    return as_json(
        await search_trace(console.workers, app.identity, channel, user, socket, MOST_LISTED, kind)
    )


@router.get("/slowest")
async def list_slowest_connections(app: OwnApp, console: Console) -> Response:
    connections = await _from_all(console, app, "slowest", "connections")
    connections.sort(key=lambda connection: -connection["queued_bytes"])
    return as_json({"connections": connections[:_MOST_SLOW]})


@router.get("/events")
async def watch_events(
    app: OwnApp, console: Console, after: Annotated[str, Query(max_length=20_000)] = ""
) -> Response:
    """The debug console. Poll with the last answer's `next`: workers record only until 5 s after a poll.

    `skipped` counts all the events that were left out under load since the recording began.
    """
    cursors, workers = _parse_cursors(after), console.workers
    names = await workers.names()
    asked = (
        workers.ask(name, {"command": "tap", "app": app.identity, "after": cursors.get(name, 0)})
        for name in names
    )
    answers = list(map(answered, await asyncio.gather(*asked)))
    events = [event for answer in answers for event in answer["events"]]
    return as_json(
        {
            "events": sorted(events, key=lambda event: event["time"]),
            "skipped": sum(answer["skipped"] for answer in answers),
            "next": ",".join(f"{name}={answer['next']}" for name, answer in zip(names, answers, strict=True)),
        }
    )


@router.post("/events", status_code=204)
async def send_event(app: OwnApp, body: Event, caller: SignedIn, console: Console) -> None:
    """Publishes within the app's sizes and its plan's messages, at most 60 times a minute."""
    console.authenticator.throttle("events from the console", Check(f"send:{app.identity}", _SEND_RATE))
    request = {"command": "publish", "app": app.identity, **body.model_dump()}
    if claim := current_claim.get():  # The worker may publish it and yet not answer in time.
        request["key"] = claim.id
    if len(json.dumps(request)) > _LARGEST_REQUEST:
        raise Invalid(
            ("data", f"the console sends at most {_LARGEST_REQUEST // 1024} KB; use an SDK for more")
        )
    _accepted(await console.workers.ask_one(request, repeatable=False), 422, "publish_refused")
    await _record(console, caller, app, "app.publish", f"{body.event} on {body.channel}")


@router.get("/deliveries")
async def list_webhook_deliveries(app: OwnApp, console: Console) -> Response:
    """Recent ones, and those that were given up and can be retried, newest first."""
    deliveries = await _from_all(console, app, "deliveries", "deliveries")
    return as_json({"deliveries": sorted(deliveries, key=lambda delivery: -delivery["time"])})


@router.post("/deliveries/retry")
async def retry_webhook_deliveries(app: OwnApp, caller: SignedIn, console: Console) -> dict[str, int]:
    """Queues again all that were given up, and that one of the app's webhooks wants."""
    answers = await console.workers.ask_all({"command": "retry_all", "app": app.identity})
    retried = sum(answered(answer)["retried"] for answer in answers.values())
    await _record(console, caller, app, "webhook.retry", f"{retried} that were given up")
    return {"retried": retried}


@router.post("/deliveries/{delivery}/retry", status_code=204)
async def retry_webhook_delivery(app: OwnApp, delivery: Name, caller: SignedIn, console: Console) -> None:
    for name, answer in (
        await console.workers.ask_all({"command": "deliveries", "app": app.identity})
    ).items():
        if any(known["id"] == delivery for known in answered(answer)["deliveries"]):
            request = {"command": "retry", "app": app.identity, "delivery": delivery}
            _accepted(await console.workers.ask(name, request, repeatable=False), 409, "conflict")
            return await _record(console, caller, app, "webhook.retry", delivery)
    raise NotFound(f'there is no delivery "{delivery}"; only recent ones are kept')


async def _look_up(console: Console, app: OwnApp, command: str, **fields: object) -> Json:
    answer = await console.workers.ask_one(
        {"command": command, "app": app.identity, "limit": MOST_LISTED, **fields}
    )
    if answer.get("invalid"):
        raise Invalid(("", answer["error"]))
    return answered(answer)


async def _from_all(console: Console, app: OwnApp, command: str, key: str) -> list[Json]:
    answers = await console.workers.ask_all({"command": command, "app": app.identity})
    return [item for answer in answers.values() for item in answered(answer)[key]]


def _accepted(answer: Json, status: int, cause: str) -> None:
    if "error" in answer and "unanswered" not in answer:
        raise Refused(status, cause, answer["error"])
    answered(answer)


def _parse_cursors(text: str) -> dict[str, int]:
    try:
        return {name: int(n) for name, _, n in (part.rpartition("=") for part in text.split(",") if part)}
    except ValueError:
        raise Invalid(("after", "expected the `next` of an earlier answer")) from None


async def _record(console: Console, caller: SignedIn, app: OwnApp, action: str, detail: str) -> None:
    record = console.registry.record_action
    await asyncio.to_thread(record, action, app.id, account=app.account, detail=detail, actor=caller.actor)
