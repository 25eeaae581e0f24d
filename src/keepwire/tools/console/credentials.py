"""Tokens, logins and one-time links. The store keeps only their digests. Every method blocks."""

import secrets
import time
from collections.abc import Callable
from typing import Literal, NamedTuple
from urllib.parse import quote

from sqlalchemy import ColumnElement, TextClause, delete, insert, or_, select, text, update

from keepwire.certificates.names import named_address
from keepwire.settings.server import Settings
from keepwire.tenants.errors import Conflict, NotFound
from keepwire.tenants.idempotency import mark_applied
from keepwire.tenants.registry import Registry
from keepwire.tenants.schema import credentials as table
from keepwire.tools.console.tokens import UNEXPIRED, digest

Kind = Literal["token", "login", "link"]

LOGIN_SECONDS = 30 * 86400
LINK_SECONDS = 3600
MOST_OF_A_KIND = 100  # For each account, and for the operator.
_FIRST_LINK = "first"  # This row is never deleted, so that only the first start prints a link.


class Credential(NamedTuple):
    """A token, login or link. `account` is None for the operator's."""

    id: str
    kind: Kind
    name: str
    account: str | None
    created: float
    expires: float | None


_COLUMNS = [table.c[name] for name in Credential._fields]


def console_link(settings: Settings, address: str, secret: str) -> str:
    """The secret is in the fragment, which reaches no proxy's log and no link preview."""
    return f"{console_url(settings, address)}/#/link/{secret}"


def invitation_link(base: str, account: str, secret: str) -> str:
    return f"{base.rstrip('/')}/#/invitation/{quote(account, safe='')}/{secret}"


def console_url(settings: Settings, address: str) -> str:
    """Where people reach the console that listens on `address`."""
    if settings.console_url:
        return settings.console_url.rstrip("/")
    host, _, port = (named_address(settings, address) if settings.console_tls else address).rpartition(":")
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host.strip("[]"), host.strip("[]"))
    return f"{'https' if settings.console_tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


class Credentials:
    """An account's credentials become invalid when its password changes or the account is deleted."""

    def __init__(self, registry: Registry, clock: Callable[[], float] = time.time) -> None:
        self._registry = registry
        self._store = registry.store
        self._clock = clock

    def issue(
        self, kind: Kind, name: str, account: str | None, seconds: float | None, *, stamp: str | None = None
    ) -> tuple[Credential, str]:
        """The credential and its secret, which cannot be had again."""
        if account is not None:
            stamp = stamp or self._registry.password_stamp(account)
            if stamp is None:
                raise Conflict(
                    f'the account "{account}" needs a password first; its tokens end when that changes'
                )
        return self._add(secrets.token_hex(6), kind, name, account, stamp, seconds)

    def first_link(self) -> str | None:
        """A link's secret, once in the life of the store."""
        with self._store.read() as db:
            if db.scalar(select(table.c.id).filter_by(id=_FIRST_LINK)):
                return None
        try:
            return self._add(_FIRST_LINK, "link", "first start", None, None, LINK_SECONDS)[1]
        except Conflict:  # Another node started at the same moment.
            return None

    def use_link(self, secret: str) -> bool:
        if self.find("link", secret) is None:  # So that a stranger cannot make the store write.
            return False
        usable = update(table).filter_by(digest=digest(secret), kind="link").where(self._unexpired())
        with self._store.write() as db:
            return db.execute(usable.values(expires=0)).rowcount == 1

    def find(self, kind: Kind, secret: str) -> Credential | None:
        return next(iter(self._valid(table.c.digest == digest(secret), table.c.kind == kind)), None)

    def visible_to(self, account: str | None) -> list[Credential]:
        """An account sees its own, and the operator everyone's."""
        own = [] if account is None else [table.c.account == account]
        return self._valid(table.c.kind != "link", *own)

    def revoke(self, credential_id: str, account: str | None) -> Credential:
        for credential in self.visible_to(account):
            if credential.id == credential_id:
                with self._store.write() as db:
                    db.execute(delete(table).filter_by(id=credential_id))
                return credential
        raise NotFound(f'there is no token "{credential_id}"')

    def _valid(self, *conditions: ColumnElement[bool]) -> list[Credential]:
        query = (
            select(table.c.stamp, *_COLUMNS).where(self._unexpired(), *conditions).order_by(table.c.created)
        )
        with self._store.read() as db:
            rows = db.execute(query).all()
        stamps = {name: self._registry.password_stamp(name) for name in {row.account for row in rows} if name}
        return [Credential(*row[1:]) for row in rows if row.stamp == stamps.get(row.account)]

    def _add(
        self, id_: str, kind: Kind, name: str, account: str | None, stamp: str | None, seconds: float | None
    ) -> tuple[Credential, str]:
        now, secret = self._clock(), f"kw_{secrets.token_urlsafe(32)}"
        credential = Credential(id_, kind, name, account, now, None if seconds is None else now + seconds)
        ordinary, own = table.c.id != _FIRST_LINK, table.c.account == account
        peers = select(table.c.id).where(ordinary, own, table.c.kind == kind).order_by(table.c.created.desc())
        with self._store.write() as db:
            mark_applied(db)
            db.execute(
                delete(table).where(ordinary, or_(table.c.expires < now, own & (table.c.stamp != stamp)))
            )
            if oldest := db.scalars(peers.offset(MOST_OF_A_KIND - 1)).all():
                if kind == "token":
                    raise Conflict(f"there are {MOST_OF_A_KIND} tokens already; revoke one first")
                db.execute(delete(table).where(table.c.id.in_(oldest)))
            db.execute(insert(table).values(digest=digest(secret), stamp=stamp, **credential._asdict()))
        return credential, secret

    def _unexpired(self) -> TextClause:
        return text(UNEXPIRED).bindparams(now=self._clock())
