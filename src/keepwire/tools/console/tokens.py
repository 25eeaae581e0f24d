"""The part of checking a credential that /stats and /metrics need, and `credentials` builds on."""

import hashlib
from typing import Literal

from keepwire.tenants.tables import Tables

# One that was issued by a clock more than a day ahead would outlast its term by as much.
UNEXPIRED = "(expires IS NULL OR expires > :now AND created < :now + 86400)"


def digest(secret: str) -> str:
    """Secrets are 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(secret.encode(errors="surrogatepass")).hexdigest()


def holder_of(tables: Tables, token: str, now: float) -> Literal["operator", "account"] | None:
    """An account's token may still have ended with its password."""
    query = f"SELECT account FROM credentials WHERE digest = :digest AND kind = 'token' AND {UNEXPIRED}"
    for (account,) in tables.rows(query, digest=digest(token), now=now):
        return "operator" if account is None else "account"
    return None
