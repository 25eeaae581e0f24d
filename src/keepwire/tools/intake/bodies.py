"""Reads bodies within a bound on memory, of which no tenant can take more than its share."""

import asyncio
from contextlib import suppress
from types import TracebackType
from typing import Self

from aiohttp import web
from aiohttp.http import HttpProcessingError

from keepwire.limits.budget import Budget
from keepwire.settings.intake import Intake
from keepwire.tools.intake.ledger import Ledger
from keepwire.tools.intake.refusals import Refused

_PATIENCE = 30.0
_SHARE = 2  # Bodies of the largest size that one app may have in memory.
_BUFFERS = 384 * 1024  # What a request may have waiting in its sockets' buffers, beside its body.
_BROKEN = (web.RequestPayloadError, HttpProcessingError, ConnectionError)


class Memory:
    def __init__(self, settings: Intake) -> None:
        self.max_body = settings.max_body_size
        self.held = 0  # Of bodies alone.
        self.by_owner: Budget[str] = Budget(settings.memory.requests)


class MemoryLease:
    """What one request has in memory. Leaving the `with` gives it back."""

    def __init__(self, memory: Memory, ledger: Ledger) -> None:
        self._memory, self._ledger, self._held = memory, ledger, 0
        self._owner = ledger.owner

    def __enter__(self) -> Self:
        self._memory.by_owner.add(self._owner, _BUFFERS)
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.resize(0)
        self._memory.by_owner.add(self._owner, -_BUFFERS)

    def resize(self, size: int) -> None:
        change, self._held = size - self._held, size
        self._memory.held += change
        self._memory.by_owner.add(self._owner, change)
        self._ledger.held_bytes += change

    def check(self) -> None:
        if self._ledger.held_bytes > _SHARE * self._memory.max_body:
            raise Refused("busy", "this app has too much data in progress at once; try again")
        self.check_account()

    def check_account(self) -> None:
        """An account may hold no more than it leaves free, so one that holds less always finds room."""
        budget = self._memory.by_owner
        if budget.held[self._owner] > budget.limit - budget.used:
            raise Refused("busy", "this account has too much data in progress at once; try again")

    async def read(self, request: web.BaseRequest, limit: int) -> bytes:
        check_length(request.content_length or 0, limit)
        if _waits_for_leave(request):
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0
        chunks, size = [], 0
        try:
            async with asyncio.timeout(_PATIENCE):
                while chunk := await request.content.readany():
                    chunks.append(chunk)
                    self.resize(size := size + len(chunk))
                    check_length(size, limit)
                    self.check()
        except (TimeoutError, *_BROKEN):
            raise Refused("slow_body", f"the whole body did not arrive within {_PATIENCE:g} s") from None
        else:
            return b"".join(chunks)
        finally:
            chunks.clear()  # A refusal's traceback may outlive the lease.


def check_length(length: int, limit: int) -> None:
    if length > limit:
        raise Refused("too_large", f"a body may have {limit} bytes; send smaller batches")


async def discard(request: web.BaseRequest, limit: int) -> None:
    """Reads a refused body to its end. An agent that is cut off sees no answer, and retries."""
    content = request.content
    if (request.content_length or 0) > limit or (_waits_for_leave(request) and not content.total_bytes):
        return
    with suppress(TimeoutError, *_BROKEN):
        async with asyncio.timeout(_PATIENCE):
            while content.total_bytes <= limit and await content.readany():
                pass


async def hold(request: web.BaseRequest, seconds: float) -> None:
    """Waits, without letting what is left of a refused body gather in memory."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            with suppress(*_BROKEN):
                while await request.content.readany():
                    pass
            await asyncio.sleep(seconds)


def _waits_for_leave(request: web.BaseRequest) -> bool:
    return request.headers.get("Expect", "").lower() == "100-continue"
