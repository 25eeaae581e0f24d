"""Finds out who made a request, and makes a tenant's request wait for its turn."""

from contextlib import AsyncExitStack

from fastapi import Request
from fastapi.security import APIKeyCookie, HTTPBearer

from keepwire.tools.console.authenticator import Authenticator, Caller
from keepwire.tools.console.errors import Refused

COOKIE = "keepwire_login"

bearer = HTTPBearer(scheme_name="token", auto_error=False)
cookie = APIKeyCookie(name=COOKIE, scheme_name="login", auto_error=False)


def address_of(request: Request) -> str:
    return request.client.host if request.client else "unknown"


class Admission(AsyncExitStack):
    """One request's. A tenant's turn lasts until this is closed."""

    def __init__(self, request: Request, authenticator: Authenticator) -> None:
        super().__init__()
        self._request = request
        self._authenticator = authenticator
        self._caller: Caller | None = None

    async def caller(self) -> Caller:
        if self._caller is None:
            self._caller = caller = await self._identify()
            self._request.state.is_operator = caller.account is None
            if caller.identity:
                await self.enter_async_context(self._authenticator.requests.take(caller.identity))
        return self._caller

    async def _identify(self) -> Caller:
        request, identify = self._request, self._authenticator.identify
        if token := await bearer(request):
            caller, why = (
                await identify("token", token.credentials, address_of(request)),
                "the token is not valid",
            )
        elif login := await cookie(request):
            caller, why = (
                await identify("login", login, address_of(request)),
                "this login has ended; sign in again",
            )
        else:
            caller, why = None, "send Authorization: Bearer TOKEN, or sign in"
        if caller is None:
            raise Refused(401, "unauthenticated", why, {"WWW-Authenticate": "Bearer"})
        return caller
