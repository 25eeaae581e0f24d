"""Every failure is answered as {"error": text, "cause": name, "problems": [...]}, and counted by cause."""

from collections import Counter
from collections.abc import Iterable, Mapping

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from keepwire.tenants.errors import Conflict, Harmful, Invalid, NotFound, ReadOnly, Stale, StoreDown
from keepwire.tools.console.port import failure
from keepwire.tools.console.workers import Unanswered

_KNOWN: dict[type[Exception], tuple[int, str]] = {
    NotFound: (404, "not_found"),
    ReadOnly: (409, "read_only"),
    Conflict: (409, "conflict"),
    Harmful: (409, "needs_consent"),
    Stale: (412, "stale"),
    Invalid: (422, "invalid"),
    StoreDown: (503, "store_down"),
    Unanswered: (503, "worker_down"),
}


class Problem(BaseModel):
    path: str
    text: str


class Failure(BaseModel):
    error: str
    cause: str
    problems: list[Problem]


class Refused(Exception):
    def __init__(
        self,
        status: int,
        cause: str,
        message: str,
        headers: Mapping[str, str] | None = None,
        problems: Iterable[tuple[str, str]] = (),
    ) -> None:
        super().__init__(message)
        self.status, self.cause, self.headers, self.problems = status, cause, headers, problems

    def answer(self, counts: Counter[str]) -> Response:
        counts[self.cause] += 1
        body = failure(self.cause, str(self), self.problems)
        return Response(body, self.status, self.headers, "application/json")


def handle_errors(app: FastAPI, counts: Counter[str]) -> None:
    async def answer(request: Request, error: Exception) -> Response:
        return answer_to(request, error, counts)

    for kind in (Refused, RequestValidationError, HTTPException, *_KNOWN):
        app.add_exception_handler(kind, answer)


def answer_to(request: Request, error: Exception, counts: Counter[str]) -> Response:
    if isinstance(error, StoreDown) and not getattr(request.state, "is_operator", False):
        # The reason names the database's path, host or user.
        error = StoreDown("the tenant store cannot be used just now; the server's log says why")
    return _as_refusal(error).answer(counts)


def _as_refusal(error: Exception) -> Refused:
    if isinstance(error, Refused):
        return error
    if isinstance(error, HTTPException):
        cause = "not_found" if error.status_code == 404 else "invalid"
        return Refused(error.status_code, cause, error.detail, error.headers)
    if isinstance(error, RequestValidationError):  # FastAPI's own answer repeats the input, passwords too.
        error = Invalid(*map(_problem, error.errors()))
    status, cause = next(_KNOWN[kind] for kind in type(error).__mro__ if kind in _KNOWN)
    return Refused(status, cause, str(error), problems=getattr(error, "problems", ()))


def _problem(error: Mapping[str, object]) -> tuple[str, str]:
    location = error["loc"]
    assert isinstance(location, tuple)
    if location == ("body",) or error["type"] == "json_invalid":
        return "", "expected a JSON object as the body, with Content-Type: application/json"
    return ".".join(map(str, location[1:])), str(error["msg"]).removeprefix("Value error, ").replace(
        "Input should be", "expected"
    )
