"""Signing in and out, and tokens."""

import math
import time
from typing import Annotated, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from keepwire import __version__
from keepwire.tenants.errors import NotFound
from keepwire.tools.console.access import Name, SignedIn
from keepwire.tools.console.admission import COOKIE, address_of
from keepwire.tools.console.credentials import LOGIN_SECONDS
from keepwire.tools.console.routes.bodies import Body
from keepwire.tools.console.services import Console

router = APIRouter(tags=["logins and tokens"])


class Password(Body):
    account: str
    password: str


class SignInLink(Body):
    secret: str


class Session(BaseModel):
    """`account` is null for the operator. A login must send `csrf` as X-CSRF-Token with every change."""

    account: str | None
    csrf: str | None
    version: str


class TokenRequest(Body):
    name: Annotated[str, Field(min_length=1, max_length=100, pattern=r"^\P{C}+$")]
    account: str | None = None
    days: Annotated[int, Field(gt=0, le=36500)] | None = None


class Token(BaseModel):
    id: str
    kind: Literal["token", "login"]
    name: str
    account: str | None
    created: float
    expires: float | None


class NewToken(Token):
    token: str


@router.post("/session", status_code=204)
async def sign_in(body: Password, request: Request, response: Response, console: Console) -> None:
    _set_cookie(
        request,
        response,
        await console.authenticator.log_in(body.account, body.password, address_of(request)),
    )


@router.post("/session/link", status_code=204)
async def sign_in_by_link(body: SignInLink, request: Request, response: Response, console: Console) -> None:
    """Signs the operator in with the secret of a link from `keepwire login`. It works once."""
    _set_cookie(
        request, response, await console.authenticator.log_in_by_link(body.secret, address_of(request))
    )


@router.get("/session")
async def show_session(caller: SignedIn) -> Session:
    return Session(account=caller.account, csrf=caller.csrf, version=__version__)


@router.delete("/session", status_code=204)
def sign_out(caller: SignedIn, response: Response, console: Console) -> None:
    if caller.csrf and caller.credential:
        console.credentials.revoke(caller.credential, caller.account)
        console.authenticator.forget()
    response.delete_cookie(COOKIE)


@router.get("/tokens")
def list_tokens(caller: SignedIn, console: Console) -> list[Token]:
    """Tokens and logins, which are revoked alike."""
    return [Token(**found._asdict()) for found in console.credentials.visible_to(caller.account)]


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


def _set_cookie(request: Request, response: Response, secret: str) -> None:
    secure = request.scope["scheme"] == "https"
    response.set_cookie(COOKIE, secret, LOGIN_SECONDS, secure=secure, httponly=True, samesite="strict")
