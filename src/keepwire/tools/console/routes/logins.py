"""Signing in and out, and tokens."""

import asyncio
import math
import time
from typing import Annotated, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field, StringConstraints

from keepwire import __version__
from keepwire.tenants.errors import NotFound
from keepwire.tools.console.access import Name, SignedIn
from keepwire.tools.console.admission import address_of, cookie_names
from keepwire.tools.console.credentials import LOGIN_SECONDS
from keepwire.tools.console.routes.bodies import Body, Days
from keepwire.tools.console.services import Console

router = APIRouter(tags=["logins and tokens"])


class Password(Body):
    account: str
    password: str


class SignInLink(Body):
    secret: str


class Acceptance(Password):
    secret: str


class Session(BaseModel):
    """`account` is null for the operator. A login must send `csrf` as X-CSRF-Token with every change."""

    account: str | None
    csrf: str | None
    version: str
    console_url: str | None


class TokenRequest(Body):
    name: Annotated[
        str, StringConstraints(strip_whitespace=True, min_length=1, max_length=100, pattern=r"^\P{C}+$")
    ]
    account: str | None = None
    days: Annotated[Days, Field(gt=0, le=36500)] | None = None


class Token(BaseModel):
    id: str
    kind: Literal["token", "login"]
    name: str
    account: str | None
    created: float
    expires: float | None
    current: bool = Field(False, description="Whether this request was made with it.")


class NewToken(Token):
    token: str


@router.post("/session", status_code=204)
async def sign_in(body: Password, request: Request, response: Response, console: Console) -> None:
    login = await console.authenticator.log_in(body.account, body.password, address_of(request))
    await _set_cookies(request, response, login, console)


@router.post("/session/link", status_code=204)
async def sign_in_by_link(body: SignInLink, request: Request, response: Response, console: Console) -> None:
    """Signs the operator in with the secret of a link from `keepwire login`. It works once."""
    login = await console.authenticator.log_in_by_link(body.secret, address_of(request))
    await _set_cookies(request, response, login, console)


@router.post("/session/invitation", status_code=204)
async def accept_invitation(body: Acceptance, request: Request, response: Response, console: Console) -> None:
    """Sets the account's password with the secret of its invitation, and signs it in. It works once."""
    log_in = console.authenticator.log_in_by_invitation
    login = await log_in(body.account, body.secret, body.password, address_of(request))
    await _set_cookies(request, response, login, console)


@router.get("/session")
async def show_session(caller: SignedIn, console: Console) -> Session:
    return Session(
        account=caller.account,
        csrf=caller.csrf,
        version=__version__,
        console_url=console.settings.console_url,
    )


@router.delete("/session", status_code=204)
async def sign_out(caller: SignedIn, request: Request, response: Response, console: Console) -> None:
    if caller.csrf and caller.credential:
        await asyncio.to_thread(console.credentials.revoke, caller.credential, caller.account)
        console.authenticator.forget()
        for name in await cookie_names(console.authenticator):
            if request.cookies.get(name) == request.state.admission.secret:
                response.delete_cookie(name)


@router.get("/tokens")
def list_tokens(caller: SignedIn, console: Console) -> list[Token]:
    """Tokens and logins, which are revoked alike."""
    visible = console.credentials.visible_to(caller.account)
    return [Token(**found._asdict(), current=found.id == caller.credential) for found in visible]


@router.post("/tokens", status_code=201)
def create_token(body: TokenRequest, caller: SignedIn, console: Console) -> NewToken:
    """Only this answer has the token. It acts as the caller, or as the `account` that the operator names."""
    account = caller.account if body.account is None else body.account
    if not caller.owns(account):
        raise NotFound(f'there is no account "{account}"')
    if account is not None:
        console.registry.account(account)
    seconds: float | None = body.days and body.days * 86400
    if caller.expires is not None:  # A token must not create one that outlives it.
        seconds = min(seconds or math.inf, max(1.0, caller.expires - time.time()))
    issued, secret = console.credentials.issue("token", body.name, account, seconds)
    console.registry.record_action(
        "token.create", issued.id, account=account, detail=body.name, actor=caller.actor
    )
    return NewToken(**issued._asdict(), token=secret)


@router.delete("/tokens/{token_id}", status_code=204)
def revoke_token(token_id: Name, caller: SignedIn, console: Console) -> None:
    gone = console.credentials.revoke(token_id, caller.account)
    console.authenticator.forget()
    action = f"{gone.kind}.revoke"
    console.registry.record_action(
        action, gone.id, account=gone.account, detail=gone.name, actor=caller.actor
    )


async def _set_cookies(request: Request, response: Response, secret: str, console: Console) -> None:
    secure = request.scope["scheme"] == "https"
    for name in await cookie_names(console.authenticator):
        response.set_cookie(name, secret, LOGIN_SECONDS, secure=secure, httponly=True, samesite="strict")
