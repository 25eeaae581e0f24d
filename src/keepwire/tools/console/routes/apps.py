"""Apps and their secrets."""

import asyncio
from functools import partial
from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel

from keepwire.limits.rate import Check, Rate
from keepwire.settings.tenancy import App
from keepwire.settings.values import Delay
from keepwire.tools.console.access import OwnApp, Scope, SignedIn
from keepwire.tools.console.authenticator import Caller
from keepwire.tools.console.errors import Refused
from keepwire.tools.console.routes.bodies import AppChanges, Body
from keepwire.tools.console.services import Console

router = APIRouter(tags=["apps"])

NEW_APPS = Rate(1000, 3600)

# Every other setting is the operator's, so a limit that is added later is safe from the start.
TENANT_SETTINGS = (
    "name",
    "client_events",
    "subscription_count",
    "watchlists",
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


class Rotation(Body):
    overlap: Delay = 86400


@router.get("/apps")
def list_apps(account: Scope, console: Console) -> list[AppSummary]:
    registry = console.registry
    return [AppSummary(**vars(app), read_only=registry.is_read_only(app)) for app in registry.apps(account)]


@router.post("/apps", status_code=201)
async def create_app(body: AppChanges, caller: SignedIn, console: Console) -> AppDetail:
    """Generates the id, key and secret unless the operator gives them."""
    if caller.account and (await asyncio.to_thread(console.registry.account, caller.account)).suspended:
        raise Refused(403, "account_suspended", "a suspended account cannot make apps")
    values = {"account": caller.account} | _permitted(body.given(), caller)
    if caller.identity:  # The store remembers every id for good.
        console.authenticator.throttle("new apps", Check(f"create:{caller.identity}", NEW_APPS))
    create = partial(console.registry.create_app, values, actor=caller.actor, by_tenant=bool(caller.account))
    return _detail(await asyncio.to_thread(create), console)


@router.get("/apps/{app_id}")
def show_app(app: OwnApp, console: Console) -> AppDetail:
    return _detail(app, console)


@router.patch("/apps/{app_id}")
def update_app(app: OwnApp, body: AppChanges, caller: SignedIn, console: Console) -> AppDetail:
    changes = _permitted(body.given(), caller)
    changed = console.registry.update_app(app.id, changes, actor=caller.actor, by_tenant=bool(caller.account))
    return _detail(changed, console)


@router.post("/apps/{app_id}/rotate")
def rotate_secret(app: OwnApp, caller: SignedIn, console: Console, body: Rotation | None = None) -> AppDetail:
    """Makes a new secret. The old one stays valid for `overlap`, a day unless given."""
    overlap = (body or Rotation()).overlap
    return _detail(console.registry.rotate_secret(app.id, overlap, actor=caller.actor), console)


@router.delete("/apps/{app_id}", status_code=204)
def delete_app(app: OwnApp, caller: SignedIn, console: Console) -> None:
    console.registry.delete_app(app.id, actor=caller.actor)


def _detail(app: App, console: Console) -> AppDetail:
    return AppDetail.model_construct(**vars(app), read_only=console.registry.is_read_only(app))


def _permitted(changes: dict[str, Any], caller: Caller) -> dict[str, Any]:
    if caller.account is None:
        return changes
    if changes.get("account") == caller.account:
        del changes["account"]
    if barred := [name for name in changes if name in App.model_fields and name not in TENANT_SETTINGS]:
        raise Refused(403, "operator_only", f"only the operator may set {', '.join(barred)}")
    return changes
