"""Accounts and plans. A tenant may read its own, and change nothing but its password."""

import asyncio
import time
from contextlib import nullcontext
from datetime import UTC, date, datetime
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from keepwire.settings.tenancy import Account, Plan
from keepwire.tenants.errors import NotFound, StoreDown
from keepwire.tenants.standing import Standing, State, billing_url, grace_end, state_of
from keepwire.tools.console.access import Name, Operator, OwnAccount, SignedIn
from keepwire.tools.console.admission import address_of
from keepwire.tools.console.authenticator import Caller
from keepwire.tools.console.credentials import invitation_link
from keepwire.tools.console.errors import Refused
from keepwire.tools.console.routes.bodies import AccountChanges, Body, Days, NewAccount, PlanChanges
from keepwire.tools.console.routes.care import Careful, tag
from keepwire.tools.console.services import Console

router = APIRouter(tags=["accounts and plans"])


class QuotaUse(BaseModel):
    name: str = Field(description="The setting that gives the limit.")
    used: int
    limit: int
    app: str | None = Field(description="The id, if the limit is one app's own.")


class AccountUsage(BaseModel):
    apps: int
    connections: int | None
    today: dict[str, int]
    quotas: list[QuotaUse]


class AccountDetail(Account):
    state: State
    read_only: bool
    grace_ends: datetime | None
    billing_url: str | None
    usage: AccountUsage | None


class PlanDetail(Plan):
    read_only: bool


class Renewal(Body):
    days: Days | None = None
    until: date | None = None


class NewPassword(Body):
    password: str | None
    current: str = ""


class Invitation(BaseModel):
    url: str
    secret: str
    expires: datetime


@router.get("/accounts")
def list_accounts(
    caller: SignedIn,
    console: Console,
    metadata: Annotated[str | None, Query(description="KEY=VALUE: only accounts that have it.")] = None,
) -> list[AccountDetail]:
    registry = console.registry
    own = None if caller.account is None else registry.account(caller.account)
    standings = _standings(console, own)
    found = [
        _detail(account, standings, caller, console) for account in ([own] if own else registry.accounts())
    ]
    key, _, value = (metadata or "").partition("=")
    return [account for account in found if metadata is None or account.metadata.get(key) == value]


@router.post("/accounts", status_code=201)
async def create_account(
    body: NewAccount, caller: Operator, console: Console, response: Response
) -> AccountDetail:
    values = {name: value for name, value in body.given().items() if name != "password"}
    create = partial(console.registry.create_account, values, password=body.password, actor=caller.actor)
    async with console.authenticator.hashing.take(caller.actor) if body.password else nullcontext():
        return await asyncio.to_thread(lambda: _account(create(), caller, console, response))


@router.get("/accounts/{name}")
def show_account(
    account: OwnAccount, caller: SignedIn, console: Console, response: Response
) -> AccountDetail:
    return _account(account, caller, console, response)


@router.patch("/accounts/{name}")
def update_account(
    name: Name, body: AccountChanges, caller: Operator, care: Careful, console: Console, response: Response
) -> AccountDetail:
    account = console.registry.update_account(name, body.given(), actor=caller.actor, care=care)
    return _account(account, caller, console, response)


@router.post("/accounts/{name}/renew")
def renew_account(
    name: Name, body: Renewal, caller: Operator, care: Careful, console: Console, response: Response
) -> AccountDetail:
    """`days` count from the present expiry, or from today if that has passed or there is none."""
    account = console.registry.renew_account(
        name, days=body.days, until=body.until, actor=caller.actor, care=care
    )
    return _account(account, caller, console, response)


@router.post("/accounts/{name}/invitation", status_code=201)
def invite(name: Name, caller: Operator, console: Console, request: Request) -> Invitation:
    """A link with which the tenant chooses a password. It works once, and replaces an earlier one."""
    secret, expires = console.registry.invite(name, actor=caller.actor)
    url = invitation_link(console.settings.console_url or str(request.base_url), name, secret)
    return Invitation(url=url, secret=secret, expires=datetime.fromtimestamp(int(expires), UTC))


@router.put("/accounts/{name}/password", status_code=204)
async def set_password(
    account: OwnAccount, body: NewPassword, caller: SignedIn, console: Console, request: Request
) -> None:
    """Ends the account's logins and tokens. A tenant must give its `current` password. Null removes it."""
    if caller.account is not None:
        if body.password is None:
            raise Refused(403, "operator_only", "only the operator may remove a password")
        if not await console.authenticator.check_password(account.name, body.current, address_of(request)):
            raise Refused(
                403, "wrong_password", "the current password is wrong", problems=[("current", "is wrong")]
            )
    async with console.authenticator.hashing.take(caller.identity or caller.actor):
        await asyncio.to_thread(
            console.registry.set_password, account.name, body.password, actor=caller.actor
        )
    console.authenticator.forget()


@router.delete("/accounts/{name}", status_code=204)
def delete_account(name: Name, caller: Operator, console: Console, with_apps: bool = False) -> None:
    console.registry.delete_account(name, with_apps=with_apps, actor=caller.actor)
    console.authenticator.forget()


@router.get("/plans")
def list_plans(caller: SignedIn, console: Console) -> list[PlanDetail]:
    plans = console.registry.plans()
    if caller.account is not None:
        own = console.registry.account(caller.account).plan
        plans = [plan for plan in plans if plan.name == own]
    return [_plan(plan, console) for plan in plans]


@router.post("/plans", status_code=201)
def create_plan(body: PlanChanges, caller: Operator, console: Console, response: Response) -> PlanDetail:
    tag(response, plan := console.registry.create_plan(body.given(), actor=caller.actor))
    return _plan(plan, console)


@router.get("/plans/{name}")
def show_plan(name: Name, caller: SignedIn, console: Console, response: Response) -> PlanDetail:
    if caller.account is not None and console.registry.account(caller.account).plan != name:
        raise NotFound(f'there is no plan "{name}"')
    tag(response, plan := console.registry.plan(name))
    return _plan(plan, console)


@router.patch("/plans/{name}")
def update_plan(
    name: Name, body: PlanChanges, caller: Operator, care: Careful, console: Console, response: Response
) -> PlanDetail:
    tag(response, plan := console.registry.update_plan(name, body.given(), actor=caller.actor, care=care))
    return _plan(plan, console)


@router.delete("/plans/{name}", status_code=204)
def delete_plan(name: Name, caller: Operator, console: Console) -> None:
    console.registry.delete_plan(name, actor=caller.actor)


def _account(account: Account, caller: Caller, console: Console, response: Response) -> AccountDetail:
    if caller.account is None:  # It would let a tenant test guesses at the metadata.
        tag(response, account)
    return _detail(account, _standings(console, account), caller, console)


def _standings(console: Console, only: Account | None) -> dict[str, Standing]:
    try:
        return console.standings(only)
    except StoreDown:  # A change that was made must still be answered as made.
        return {}


def _detail(
    account: Account, standings: dict[str, Standing], caller: Caller, console: Console
) -> AccountDetail:
    standing = standings.get(f"account:{account.identity}")
    shown = account if caller.account is None else account.model_copy(update={"metadata": {}})
    return AccountDetail.model_construct(
        **vars(shown),
        state=state_of(account, time.time()),
        read_only=console.registry.is_read_only(account),
        grace_ends=grace_end(account),
        billing_url=billing_url(console.settings, account),
        usage=_usage(standing) if standing else None,
    )


def _usage(standing: Standing) -> AccountUsage:
    return AccountUsage(
        apps=len(standing.apps),
        connections=standing.connections,
        today={"messages": 0, **standing.today},
        quotas=[QuotaUse(**quota._asdict()) for quota in standing.quotas],
    )


def _plan(plan: Plan, console: Console) -> PlanDetail:
    return PlanDetail.model_construct(**vars(plan), read_only=console.registry.is_read_only(plan))
