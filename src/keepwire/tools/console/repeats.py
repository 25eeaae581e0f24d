"""Idempotency-Key: a write that is sent again gets its first answer, and changes nothing more.

An answer may hold a token, and a request a password. So the store gets the one encrypted and the other as an
HMAC, under a key that comes from the caller's own token or login, which the store does not have.
"""

import asyncio
import hmac
import os
import time
from contextlib import suppress

from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from fastapi import Request, Response
from msgspec import msgpack
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from keepwire.tenants.errors import StoreError
from keepwire.tenants.idempotency import OPERATOR, Claim, Keys, current_claim
from keepwire.tools.console.admission import Admission
from keepwire.tools.console.errors import Refused
from keepwire.tools.console.tokens import digest

HEADER = "Idempotency-Key"
MAX_KEY = 255
_PATIENCE = 5.0  # For a first request that is still under way.
_NONCE = 12
_KEPT_HEADERS = (b"content-type", b"etag")


async def once(app: ASGIApp, request: Request, body: bytes, admission: Admission, keys: Keys) -> ASGIApp:
    """What answers the request: `app` the first time, and afterwards the answer that it gave."""
    caller, key = await admission.caller(), request.headers[HEADER]
    if not 0 < len(key) <= MAX_KEY:
        raise Refused(422, "invalid", f"an {HEADER} has 1 to {MAX_KEY} characters")
    owner = caller.identity or OPERATOR
    key_id, secret = digest(f"{owner}\n{key}"), admission.secret.encode()
    asked = msgpack.encode(
        (key_id, request.method, request.scope["path"], request.scope["query_string"], body)
    )
    fingerprint = hmac.digest(secret, asked, "sha256").hex()
    cipher = AESGCM(hmac.digest(secret, key_id.encode(), "sha256"))

    deadline = time.monotonic() + _PATIENCE
    while not isinstance(found := await asyncio.to_thread(keys.claim, key_id, owner, fingerprint), Claim):
        if found.request != fingerprint:
            raise Refused(
                422, "key_reused", f"this {HEADER} was used for another request, or with another token"
            )
        if found.answer is not None:
            return _replay(cipher.decrypt(found.answer[:_NONCE], found.answer[_NONCE:], None))
        if found.is_abandoned:
            raise Refused(409, "answer_lost", "this request has taken effect, but its answer was lost")
        if time.monotonic() > deadline:
            raise Refused(409, "in_progress", "this request is still under way", {"Retry-After": "1"})
        await asyncio.sleep(0.2)
    return _recording(app, found, cipher, keys)


def _recording(app: ASGIApp, claim: Claim, cipher: AESGCM, keys: Keys) -> ASGIApp:
    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        messages: list[Message] = []

        async def keep(message: Message) -> None:
            messages.append(message)

        claimed = current_claim.set(claim)
        try:
            await app(scope, receive, keep)
        finally:  # After a fault too, which has been answered with 500.
            current_claim.reset(claimed)
            if messages:
                nonce, succeeded = os.urandom(_NONCE), messages[0]["status"] < 300
                sealed = nonce + cipher.encrypt(nonce, _record(messages), None)
                with suppress(StoreError):  # The claim still says whether the change was made.
                    await asyncio.to_thread(keys.finish, claim, sealed, succeeded)
            for message in messages:
                await send(message)

    return answer


def _record(messages: list[Message]) -> bytes:
    start, *parts = messages
    headers = {name.decode(): value.decode() for name, value in start["headers"] if name in _KEPT_HEADERS}
    return msgpack.encode((start["status"], headers, b"".join(part.get("body", b"") for part in parts)))


def _replay(record: bytes) -> Response:
    status, headers, body = msgpack.decode(record)
    return Response(body, status, headers | {"Idempotent-Replayed": "true"})
