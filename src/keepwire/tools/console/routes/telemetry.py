"""An app's telemetry and its tokens for the intake, and the intake's back ends."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel

from keepwire.settings.intake import TOKEN_SETTINGS, TokenKind, check_drop_rules, token_id
from keepwire.tenants.errors import Invalid
from keepwire.tools.console.access import Name, Operator, OwnApp, SignedIn
from keepwire.tools.console.errors import Refused
from keepwire.tools.console.routes.bodies import Body
from keepwire.tools.console.routes.monitoring import as_json
from keepwire.tools.console.services import Console
from keepwire.tools.console.telemetry import ask_intake
from keepwire.tools.console.workers import Json

router = APIRouter(tags=["telemetry"])


class WantedToken(Body):
    kind: TokenKind = "write"


class IntakeToken(BaseModel):
    id: str
    kind: TokenKind


class NewIntakeToken(IntakeToken):
    token: str


@router.get("/intake")
async def show_intake(_: Operator, console: Console) -> Response:
    """This machine's intake: its back ends' health, and each app's figures."""
    return as_json(await _ask(console, {"command": "stats"}))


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


@router.get("/apps/{app_id}/tokens")
def list_intake_tokens(app: OwnApp) -> list[IntakeToken]:
    return [
        IntakeToken(id=token_id(digest), kind=kind)
        for kind, setting in TOKEN_SETTINGS.items()
        for digest in getattr(app, setting)
    ]


@router.post("/apps/{app_id}/tokens", status_code=201)
def create_intake_token(
    app: OwnApp, caller: SignedIn, console: Console, body: WantedToken | None = None
) -> NewIntakeToken:
    """Only its hash is kept, so this is the one time that it is shown."""
    kind = (body or WantedToken()).kind
    name, token = console.registry.create_token(app.id, kind, actor=caller.actor)
    return NewIntakeToken(id=name, kind=kind, token=token)


@router.delete("/apps/{app_id}/tokens/{token_id}", status_code=204)
def revoke_intake_token(app: OwnApp, token_id: Name, caller: SignedIn, console: Console) -> None:
    console.registry.revoke_token(app.id, token_id, actor=caller.actor)


async def _ask(console: Console, request: Json) -> Json:
    if not console.settings.intake:
        raise Refused(404, "intake_off", "this server takes no telemetry: its settings have no [intake]")
    answer = await ask_intake(console.settings, request)
    if "error" in answer:
        raise Refused(503, "intake_down", answer["error"])
    return answer
