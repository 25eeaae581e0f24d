"""One-time links with which a tenant chooses its password: its first, or one in place of a forgotten one."""

import hashlib
import secrets
import time

from sqlalchemy import Connection, delete, insert, select

from keepwire.tenants.schema import invitations

SECONDS = 7 * 86400


def issue(db: Connection, identity: str, stamp: str | None) -> tuple[str, float]:
    """The secret, and when it expires. It replaces an earlier one, and ends when the password changes."""
    secret, expires = f"kw_{secrets.token_urlsafe(32)}", time.time() + SECONDS
    end(db, identity)
    db.execute(
        insert(invitations).values(account=identity, digest=_digest(secret), stamp=stamp, expires=expires)
    )
    return secret, expires


def is_open(db: Connection, identity: str, stamp: str | None, secret: str) -> bool:
    query = select(invitations.c.expires).filter_by(account=identity, digest=_digest(secret), stamp=stamp)
    return time.time() < (db.scalar(query) or 0)


def end(db: Connection, identity: str) -> None:
    db.execute(delete(invitations).filter_by(account=identity))


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="surrogatepass")).hexdigest()
