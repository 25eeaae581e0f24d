"""Signatures on subscriptions, sign-ins and HTTP requests."""

import hashlib
import hmac
import re
from collections.abc import Iterator, Sequence
from urllib.parse import quote, unquote

from keepwire.speedups import is_hmac

MAX_CLOCK_SKEW = 600
MAX_TOKEN_AGE = 30 * 86400  # So that a time in milliseconds does not make a token that lasts for ever.
Pairs = list[tuple[str, str]]
# How every SDK writes a publish. One that passes in this form needs no parsing; any other takes the long way.
_USUAL_PUBLISH = re.compile(
    r"auth_key=([^&]+)&(?:auth_signature=(.{64})&)?"
    r"(auth_timestamp=([0-9]{10})&auth_version=1\.0&body_md5=(.{32}))"
    r"(?(2)|&auth_signature=(.{64}))"
)


class SignatureError(Exception):
    """Says which part was wrong, and never what the signature should have been."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause


def sign(secret: str, text: str) -> str:
    return hmac.digest(secret.encode(), text.encode(), "sha256").hex()


def _is_signed(signature: str, secrets: Sequence[str], text: str) -> bool:
    if signature.isascii():
        for secret in secrets:
            if is_hmac(secret, text.encode(), signature.encode()):
                return True
    return False


def check_auth(auth: str, key: str, secrets: Sequence[str], texts: Sequence[str]) -> None:
    """Checks a client's `key:signature` against any of the texts that it may have signed."""
    given_key, colon, signature = auth.rpartition(":")
    if given_key in (key, "") and any(_is_signed(signature, secrets, text) for text in texts):
        return
    if not colon:
        raise SignatureError(
            "auth_missing", 'expected "auth" as key:signature, from the app\'s auth endpoint'
        )
    if given_key != key:
        raise SignatureError("wrong_key", 'the key in "auth" is not the one that this socket connected with')
    message = f"invalid signature: expected the HMAC-SHA256 hex digest of {texts[0][:500]!r}"
    raise SignatureError("bad_signature", message)


def check_token(token: str, secrets: Sequence[str], channels: Sequence[str], now: float) -> None:
    """An event stream's `EXPIRES.SIGNATURE`. No other signed text starts as its does."""
    expires, _, signature = token.partition(".")
    if not (expires.isdecimal() and len(expires) < 20):
        raise SignatureError("auth_missing", "a private channel needs ?token=EXPIRES.SIGNATURE")
    if not _is_signed(signature, secrets, text := f"sse {expires} {' '.join(channels)}"):
        message = f"invalid token: expected the HMAC-SHA256 hex digest of {text[:500]!r}"
        raise SignatureError("bad_signature", message)
    if not now <= int(expires) <= now + MAX_TOKEN_AGE:
        message = f"the token must expire within 30 days of the server's clock, now {int(now)}"
        raise SignatureError("token_expired", message)


def parse_query(query: str) -> Pairs:
    """Splits on & alone and leaves + as it is, because that is how the SDKs write queries."""
    pairs = [part.partition("=")[::2] for part in query.split("&") if part]
    return [(unquote(name), unquote(value)) for name, value in pairs] if "%" in query else pairs


def signed_query(method: str, path: str, body: bytes, key: str, secret: str, now: float) -> str:
    pairs = [("auth_key", key), ("auth_timestamp", str(int(now))), ("auth_version", "1.0")]
    if body:  # As the SDKs do. Some servers reject the hash of an empty body.
        pairs.append(("body_md5", hashlib.md5(body, usedforsecurity=False).hexdigest()))
    pairs.append(("auth_signature", sign(secret, _request_text(method, path, pairs))))
    return "&".join(f"{name}={quote(value)}" for name, value in pairs)


def check_request(
    method: str, path: str, query: str, body: bytes | None, key: str, secrets: Sequence[str], now: float
) -> Pairs:
    """Returns any other parameters, as signed. `path` is decoded; `body` is None until it has come."""
    if body and query.isascii() and (usual := _USUAL_PUBLISH.fullmatch(query)):
        given_key, early, rest, stamp, digest, late = usual.groups()
        if (
            given_key == key
            and abs(int(stamp) - now) <= MAX_CLOCK_SKEW
            and digest == hashlib.md5(body, usedforsecurity=False).hexdigest()
            and _is_signed(early or late, secrets, f"{method}\n{path}\nauth_key={key}&{rest}")
        ):
            return []
    pairs = parse_query(query)
    given = dict(pairs)
    try:
        given_key, stamp, signature = given["auth_key"], given["auth_timestamp"], given["auth_signature"]
    except KeyError as missing:
        raise SignatureError("auth_missing", f"the query has no {missing.args[0]}") from None
    if given_key != key:
        raise SignatureError("wrong_key", "auth_key is not this app's key")
    if not (stamp.isdecimal() and len(stamp) < 20 and abs(int(stamp) - now) <= MAX_CLOCK_SKEW):
        message = f"auth_timestamp must be within {MAX_CLOCK_SKEW} s of the server's clock, now {int(now)}"
        raise SignatureError("clock_skew", message)
    if given.get("auth_version", "1.0") != "1.0":
        raise SignatureError("auth_version", "auth_version must be 1.0")
    if body is not None and (body or "body_md5" in given):
        digest = hashlib.md5(body, usedforsecurity=False).hexdigest()
        if given.get("body_md5") != digest:
            message = f"body_md5 is missing or wrong: the {len(body)} bytes that came hash to {digest}"
            raise SignatureError("body_md5", message)
    text = _request_text(method, path, pairs)
    if _is_signed(signature, secrets, text):
        return pairs
    for reading in _other_readings(query, pairs):
        if _is_signed(signature, secrets, _request_text(method, path, reading)):
            return reading
    message = f"invalid auth_signature: expected the HMAC-SHA256 hex digest of {text!r}; check the secret"
    raise SignatureError("bad_signature", message)


def _request_text(method: str, path: str, pairs: Pairs) -> str:
    return f"{method}\n{path}\n" + "&".join([f"{n}={v}" for n, v in sorted(pairs) if n != "auth_signature"])


def _other_readings(query: str, pairs: Pairs) -> Iterator[Pairs]:
    if "+" in query:
        yield parse_query(query.replace("+", "%20"))
    lowered = [(name.lower(), value) for name, value in pairs]
    if lowered != pairs:
        yield lowered
