"""Apps and their secrets."""

import asyncio
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Response
from pydantic import BaseModel, BeforeValidator, Field

from keepwire.limits.rate import Check, Rate
from keepwire.settings.tenancy import App
from keepwire.settings.values import Delay
from keepwire.tenants.mending import quantity
from keepwire.tenants.policy import CAPS
from keepwire.tools.console.access import OwnApp, Scope, SignedIn
from keepwire.tools.console.authenticator import Caller
from keepwire.tools.console.errors import Refused
from keepwire.tools.console.routes.bodies import AppChanges, Body
from keepwire.tools.console.routes.care import Careful, tag
from keepwire.tools.console.services import Console

router = APIRouter(tags=["apps"])

NEW_APPS = Rate(1000, 3600)

# Every other setting is the operator's, so a limit that is added later is safe from the start.
TENANT_SETTINGS = (
    "name",
    "client_events",
    "subscription_count",
    "watchlists",
    "trace_payloads",
    "allowed_origins",
    "auth_deadline",
    "cache_ttl",
    "when_slow",
    "channels",
    "webhooks",
    "drop_metrics",
    "drop_attributes",
    "token_names",
)


class AppSummary(BaseModel):
    id: str
    key: str
    name: str | None
    account: str | None
    enabled: bool
    read_only: bool


class AppDetail(App):
    read_only: bool
    in_effect: Annotated[
        dict[str, Any], Field(description="The settings that the plan changes, as they apply.")
    ]


class Rotation(Body):
    overlap: Annotated[Delay, BeforeValidator(lambda value: quantity(value))] = 86400


@router.get("/apps")
def list_apps(account: Scope, console: Console) -> list[AppSummary]:
    registry = console.registry
    return [AppSummary(**vars(app), read_only=registry.is_read_only(app)) for app in registry.apps(account)]


@router.post("/apps", status_code=201)
async def create_app(body: AppChanges, caller: SignedIn, console: Console, response: Response) -> AppDetail:
    """Generates the id, key and secret unless the operator gives them."""
    if caller.account and (await asyncio.to_thread(console.registry.account, caller.account)).suspended:
        raise Refused(403, "account_suspended", "a suspended account cannot make apps")
    values = {"account": caller.account} | _permitted(body.given(), caller)
    if caller.identity:  # The store remembers every id for good.
        console.authenticator.throttle("new apps", Check(f"create:{caller.identity}", NEW_APPS))
    create = partial(console.registry.create_app, values, actor=caller.actor, by_tenant=bool(caller.account))
    return await asyncio.to_thread(lambda: _detail(create(), console, response))


@router.get("/apps/{app_id}")
def show_app(app: OwnApp, console: Console, response: Response) -> AppDetail:
    return _detail(app, console, response)


@router.patch("/apps/{app_id}")
def update_app(
    app: OwnApp, body: AppChanges, caller: SignedIn, care: Careful, console: Console, response: Response
) -> AppDetail:
    changes, by_tenant = _permitted(body.given(), caller), bool(caller.account)
    changed = console.registry.update_app(app.id, changes, actor=caller.actor, by_tenant=by_tenant, care=care)
    return _detail(changed, console, response)


@router.post("/apps/{app_id}/rotate")
def rotate_secret(
    app: OwnApp,
    caller: SignedIn,
    care: Careful,
    console: Console,
    response: Response,
    body: Rotation | None = None,
) -> AppDetail:
    """Makes a new secret, which signs webhooks at once.

    The old one stays valid for `overlap`, a day unless given. One from an earlier rotation stops working now.
    """
    rotated = console.registry.rotate_secret(
        app.id, (body or Rotation()).overlap, actor=caller.actor, care=care
    )
    return _detail(rotated, console, response)


@router.delete("/apps/{app_id}", status_code=204)
def delete_app(app: OwnApp, caller: SignedIn, console: Console) -> None:
    console.registry.delete_app(app.id, actor=caller.actor)


def _detail(app: App, console: Console, response: Response) -> AppDetail:
    tag(response, app)
    policy = console.registry.policy(app)
    capped = policy.settings.model_copy(update={"max_history_size": policy.history_size})
    changed = {name for name in (*CAPS, "max_history_size") if getattr(capped, name) != getattr(app, name)}
    in_effect, read_only = capped.model_dump(mode="json", include=changed), console.registry.is_read_only(app)
    return AppDetail.model_construct(**vars(app), read_only=read_only, in_effect=in_effect)


def _permitted(changes: dict[str, Any], caller: Caller) -> dict[str, Any]:
    if caller.account is None:
        return changes
    if changes.get("account") == caller.account:
        del changes["account"]
    if barred := [name for name in changes if name in App.model_fields and name not in TENANT_SETTINGS]:
        raise Refused(403, "operator_only", f"only the operator may set {', '.join(barred)}")
    return changes
