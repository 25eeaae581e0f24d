"""Who may call a route. A route says so by taking one of these types as a parameter."""

import asyncio
import hmac
from typing import Annotated
from urllib.parse import unquote

from fastapi import Depends, Request
from pydantic import AfterValidator

from keepwire.settings.tenancy import Account, App
from keepwire.tenants.errors import NotFound
from keepwire.tools.console.admission import Admission, bearer, cookie
from keepwire.tools.console.authenticator import Caller
from keepwire.tools.console.errors import Refused
from keepwire.tools.console.services import Console

CSRF_HEADER = "X-CSRF-Token"

# A segment of the path. Browsers resolve "." and "..", which 0.1.0 took as names. The dashboard pads them
# with a zero-width space, which no stored name has.
Name = Annotated[str, AfterValidator(lambda segment: unquote(segment).removesuffix("\u200b"))]


# The two dependencies name the ways to sign in for the API's description.
async def _signed_in(
    request: Request, _token: Annotated[object, Depends(bearer)], _login: Annotated[object, Depends(cookie)]
) -> Caller:
    admission: Admission = request.state.admission
    caller = await admission.caller()
    sent = request.headers.get(CSRF_HEADER, "").encode()
    if caller.csrf and request.method != "GET" and not hmac.compare_digest(sent, caller.csrf.encode()):
        raise Refused(403, "csrf", f"a change made with a login needs its {CSRF_HEADER} header")
    return caller


SignedIn = Annotated[Caller, Depends(_signed_in)]


async def _operator(caller: SignedIn) -> Caller:
    if caller.account is not None:
        raise Refused(403, "operator_only", "only the operator may do this")
    return caller


# Another tenant's app or account gets the same 404 as one that does not exist.


async def _own_app(app_id: Name, caller: SignedIn, console: Console) -> App:
    try:
        app = await asyncio.to_thread(console.registry.app, app_id)
    except NotFound:
        app = None
    if app is None or not caller.owns(app.account):
        raise NotFound(f'there is no app "{app_id}"')
    return app


async def _own_account(name: Name, caller: SignedIn, console: Console) -> Account:
    if not caller.owns(name):
        raise NotFound(f'there is no account "{name}"')
    return await asyncio.to_thread(console.registry.account, name)


async def _scope(caller: SignedIn, account: str | None = None) -> str | None:
    if account is not None and not caller.owns(account):
        raise NotFound(f'there is no account "{account}"')
    return caller.account or account


Operator = Annotated[Caller, Depends(_operator)]
OwnApp = Annotated[App, Depends(_own_app)]
OwnAccount = Annotated[Account, Depends(_own_account)]
# The account that a list is narrowed to: a tenant's own, or what the operator gives as ?account=.
Scope = Annotated[str | None, Depends(_scope)]
