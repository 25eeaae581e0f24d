"""Accounts and plans. A tenant may read its own, and change nothing but its password."""

import asyncio
import time
from datetime import date
from typing import Literal

from fastapi import APIRouter, Request

from keepwire.settings.tenancy import Account, Plan
from keepwire.tenants.errors import NotFound
from keepwire.tenants.policy import AccountQuota
from keepwire.tools.console.access import Name, Operator, OwnAccount, SignedIn
from keepwire.tools.console.admission import address_of
from keepwire.tools.console.errors import Refused
from keepwire.tools.console.routes.bodies import AccountChanges, Body, PlanChanges
from keepwire.tools.console.services import Console

router = APIRouter(tags=["accounts and plans"])

State = Literal["active", "grace", "expired", "suspended"]


class AccountDetail(Account):
    state: State
    read_only: bool


class PlanDetail(Plan):
    read_only: bool


class Renewal(Body):
    days: int | None = None
    until: date | None = None


class NewPassword(Body):
    password: str | None
    current: str = ""


@router.get("/accounts")
def list_accounts(caller: SignedIn, console: Console) -> list[AccountDetail]:
    registry = console.registry
    accounts = registry.accounts() if caller.account is None else [registry.account(caller.account)]
    return [_account(account, console) for account in accounts]


@router.post("/accounts", status_code=201)
def create_account(body: AccountChanges, caller: Operator, console: Console) -> AccountDetail:
    return _account(console.registry.create_account(body.given(), actor=caller.actor), console)


@router.get("/accounts/{name}")
def show_account(account: OwnAccount, console: Console) -> AccountDetail:
    return _account(account, console)


@router.patch("/accounts/{name}")
def update_account(name: Name, body: AccountChanges, caller: Operator, console: Console) -> AccountDetail:
    return _account(console.registry.update_account(name, body.given(), actor=caller.actor), console)


@router.post("/accounts/{name}/renew")
def renew_account(name: Name, body: Renewal, caller: Operator, console: Console) -> AccountDetail:
    """`days` count from the present expiry, or from today if that has passed."""
    account = console.registry.renew_account(name, days=body.days, until=body.until, actor=caller.actor)
    return _account(account, console)


@router.put("/accounts/{name}/password", status_code=204)
async def set_password(
    account: OwnAccount, body: NewPassword, caller: SignedIn, console: Console, request: Request
) -> None:
    """Ends the account's logins and tokens. A tenant must give its `current` password. Null removes it."""
    if caller.account is not None:
        if body.password is None:
            raise Refused(403, "operator_only", "only the operator may remove a password")
        if not await console.authenticator.check_password(account.name, body.current, address_of(request)):
            raise Refused(403, "wrong_password", "the current password is wrong")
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
def create_plan(body: PlanChanges, caller: Operator, console: Console) -> PlanDetail:
    return _plan(console.registry.create_plan(body.given(), actor=caller.actor), console)


@router.get("/plans/{name}")
def show_plan(name: Name, caller: SignedIn, console: Console) -> PlanDetail:
    if caller.account is not None and console.registry.account(caller.account).plan != name:
        raise NotFound(f'there is no plan "{name}"')
    return _plan(console.registry.plan(name), console)


@router.patch("/plans/{name}")
def update_plan(name: Name, body: PlanChanges, caller: Operator, console: Console) -> PlanDetail:
    return _plan(console.registry.update_plan(name, body.given(), actor=caller.actor), console)


@router.delete("/plans/{name}", status_code=204)
def delete_plan(name: Name, caller: Operator, console: Console) -> None:
    console.registry.delete_plan(name, actor=caller.actor)


def _account(account: Account, console: Console) -> AccountDetail:
    read_only = console.registry.is_read_only(account)
    return AccountDetail.model_construct(**vars(account), state=_state(account), read_only=read_only)


def _state(account: Account) -> State:
    quota, now = AccountQuota(account), time.time()
    if account.suspended:
        return "suspended"
    return "active" if now < quota.expires_at else "grace" if now < quota.cut_off_at else "expired"


def _plan(plan: Plan, console: Console) -> PlanDetail:
    return PlanDetail.model_construct(**vars(plan), read_only=console.registry.is_read_only(plan))
