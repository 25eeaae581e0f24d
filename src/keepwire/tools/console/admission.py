"""Finds out who made a request, and makes a tenant's request wait for its turn."""

from contextlib import AsyncExitStack

from fastapi import Request
from fastapi.security import APIKeyCookie, HTTPBearer

from keepwire.tools.console.authenticator import Authenticator, Caller
from keepwire.tools.console.errors import Refused
from keepwire.tools.console.port import BAD_TOKEN, SIGN_IN

READS = ("GET", "HEAD")
COOKIE = "keepwire_login"  # As 0.1.0 names it. See `cookie_names`.

bearer = HTTPBearer(scheme_name="token", auto_error=False)
cookie = APIKeyCookie(name=COOKIE, scheme_name="login", auto_error=False)


def address_of(request: Request) -> str:
    return request.client.host if request.client else "unknown"


async def cookie_names(authenticator: Authenticator) -> tuple[str, str]:
    """Browsers share cookies between a host's ports, so each store has its own name, which comes first."""
    return f"{COOKIE}_{await authenticator.store_id()}", COOKIE


class Admission(AsyncExitStack):
    """One request's. A tenant's turn lasts until this is closed."""

    def __init__(self, request: Request, authenticator: Authenticator) -> None:
        super().__init__()
        self._request = request
        self._authenticator = authenticator
        self._caller: Caller | None = None
        self.secret = ""  # The caller's token or login.

    async def caller(self) -> Caller:
        if self._caller is None:
            self._caller = caller = await self._identify()
            self._request.state.is_operator = caller.account is None
            if caller.identity:
                await self.enter_async_context(self._authenticator.requests.take(caller.identity))
                if self._request.method not in READS:
                    await self.enter_async_context(self._authenticator.changes.take(caller.identity))
        return self._caller

    async def _identify(self) -> Caller:
        request, identify = self._request, self._authenticator.identify
        caller, why = None, SIGN_IN
        if token := await bearer(request):
            self.secret, why = token.credentials, BAD_TOKEN
            caller = await identify("token", self.secret, address_of(request))
        elif any(name.startswith(COOKIE) for name in request.cookies):
            logins = (request.cookies.get(name) for name in await cookie_names(self._authenticator))
            if login := next(filter(None, logins), None):
                self.secret, why = login, "this login has ended; sign in again"
                caller = await identify("login", login, address_of(request))
        if caller is None:
            raise Refused(401, "unauthenticated", why, {"WWW-Authenticate": "Bearer"})
        return caller
