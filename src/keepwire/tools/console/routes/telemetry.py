"""An app's telemetry and its tokens for the intake, and the intake's back ends."""

import asyncio
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel
from sqlalchemy import select

from keepwire.settings.identity import name_in
from keepwire.settings.intake import TOKEN_SETTINGS, Intake, TokenKind, TokenName, check_drop_rules, token_id
from keepwire.tenants import actions
from keepwire.tenants.errors import Conflict, Invalid, NotFound
from keepwire.tenants.registry import Registry
from keepwire.tenants.schema import usage, used_names
from keepwire.tenants.used_names import Holder
from keepwire.tools.console.access import Name, Operator, OwnApp, SignedIn
from keepwire.tools.console.agent_settings import agent_settings
from keepwire.tools.console.errors import Refused
from keepwire.tools.console.routes.bodies import Body
from keepwire.tools.console.routes.monitoring import as_json
from keepwire.tools.console.services import Console
from keepwire.tools.console.telemetry import ask_intake
from keepwire.tools.console.workers import ANSWER_TIMEOUT, Json

router = APIRouter(tags=["telemetry"])
_PURGE_PATIENCE = 70.0  # The intake waits a minute for the back ends.


class WantedToken(Body):
    kind: TokenKind = "write"
    name: TokenName | None = None


class NewName(Body):
    name: TokenName


class IntakeToken(BaseModel):
    id: str
    kind: TokenKind
    name: str | None = None


class NewIntakeToken(IntakeToken):
    token: str


@router.get("/intake")
async def show_intake(_: Operator, console: Console) -> Response:
    """This machine's intake: its back ends' health, and each app's figures."""
    return as_json(await _ask(console, {"command": "stats"}))


@router.delete("/intake/apps/{app_id}")
async def purge_telemetry(app_id: Name, caller: Operator, console: Console) -> Response:
    """Deletes from the back ends what deleted apps with this id have stored, and says what each did."""
    identities = await asyncio.to_thread(_deleted_holders, console.registry, app_id)
    outcomes = []
    for identity in identities:
        answer = await _ask(console, {"command": "purge", "app": identity}, _PURGE_PATIENCE)
        outcomes += answer["backends"]
    detail = ", ".join(sorted({f"{each['signal']} {each['outcome']}" for each in outcomes}))
    await asyncio.to_thread(_record_purge, console.registry, caller.actor, app_id, detail)
    return as_json({"complete": all(each["outcome"] != "kept" for each in outcomes), "backends": outcomes})


def _deleted_holders(registry: Registry, app_id: str) -> list[str]:
    """The identities that the id has had. Usage knows those of its later holders."""
    with registry.store.read() as db:
        found = set(db.scalars(select(usage.c.app).distinct().where(Holder(app_id, None).is_in(usage.c.app))))
        was_known = app_id.isprintable() and db.scalar(
            select(used_names.c.name).filter_by(kind="app", name=app_id)
        )
    identities = found | ({app_id} if was_known else set())
    if not identities:
        raise NotFound("no app has had that id")
    with suppress(NotFound):
        identities.discard(registry.app(name_in(app_id)).identity)
    if not identities:
        raise Conflict("this app exists; delete it first")
    return sorted(identities)


def _record_purge(registry: Registry, actor: str, app_id: str, detail: str) -> None:
    with registry.store.write() as db:
        actions.record(db, actor, "app.purge", app_id, None, detail)


@router.get("/apps/{app_id}/telemetry/agents")
def show_agent_settings(_: OwnApp, request: Request, console: Console) -> Response:
    """The intake's public address, and each agent's settings with the word TOKEN where its token goes."""
    intake = _intake(console)
    here = request.url.replace(scheme="https" if intake.tls else "http", port=intake.port, path="", query="")
    url = (intake.public_url or str(here)).rstrip("/")
    return as_json({"url": url, "agents": [each._asdict() for each in agent_settings(url)]})


@router.get("/apps/{app_id}/telemetry")
async def show_telemetry(app: OwnApp, console: Console) -> Response:
    return as_json(await _ask(console, {"command": "app", "app": app.identity}))


@router.get("/apps/{app_id}/telemetry/preview")
async def preview_drop_rule(
    app: OwnApp, console: Console, rule: Annotated[str, Query(min_length=1, max_length=500)]
) -> Response:
    """How many active series the rule would drop. It changes nothing."""
    try:
        check_drop_rules((rule,))
    except ValueError as error:
        raise Invalid(("rule", str(error))) from None
    answer = await _ask(console, {"command": "preview", "app": app.identity, "rule": rule})
    if not answer.pop("usable"):
        raise Invalid(("rule", "RE2 cannot compile it"))
    return as_json(answer)


@router.get("/apps/{app_id}/tokens", response_model_exclude_none=True)
def list_intake_tokens(app: OwnApp) -> list[IntakeToken]:
    return [
        IntakeToken(id=token_id(digest), kind=kind, name=app.token_names.get(token_id(digest)))
        for kind, setting in TOKEN_SETTINGS.items()
        for digest in getattr(app, setting)
    ]


@router.post("/apps/{app_id}/tokens", status_code=201)
def create_intake_token(
    app: OwnApp, caller: SignedIn, console: Console, body: WantedToken | None = None
) -> NewIntakeToken:
    """Only its hash is kept, so this is the one time that it is shown."""
    wanted = body or WantedToken()
    made, token = console.registry.create_token(app.id, wanted.kind, actor=caller.actor, label=wanted.name)
    return NewIntakeToken(id=made, kind=wanted.kind, name=wanted.name, token=token)


@router.patch("/apps/{app_id}/tokens/{token_id}")
def rename_intake_token(
    app: OwnApp, token_id: Name, body: NewName, caller: SignedIn, console: Console
) -> IntakeToken:
    for token in list_intake_tokens(app):
        if token.id == token_id:
            names = app.token_names | {token_id: body.name}
            console.registry.update_app(app.id, {"token_names": names}, actor=caller.actor)
            return token.model_copy(update={"name": body.name})
    raise NotFound("this app has no token with that id")


@router.delete("/apps/{app_id}/tokens/{token_id}", status_code=204)
def revoke_intake_token(app: OwnApp, token_id: Name, caller: SignedIn, console: Console) -> None:
    console.registry.revoke_token(app.id, token_id, actor=caller.actor)


def _intake(console: Console) -> Intake:
    if not console.settings.intake:
        raise Refused(404, "intake_off", "this server takes no telemetry: its settings have no [intake]")
    return console.settings.intake


async def _ask(console: Console, request: Json, patience: float = ANSWER_TIMEOUT) -> Json:
    _intake(console)
    answer = await ask_intake(console.settings, request, patience)
    if "error" in answer:
        raise Refused(503, "intake_down", answer["error"])
    return answer
