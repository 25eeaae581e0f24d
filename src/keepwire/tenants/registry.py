"""Everything that an operator or a tenant can do to plans, accounts and apps.

The commands and the REST API both call this. Methods block, may run on several threads, and raise the errors
of `tenants.errors`. Values are written as in the settings file, and None puts a setting back to its default.
"""

import hashlib
import secrets
import string
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import UTC, date, datetime, timedelta
from functools import partial
from typing import Any

from sqlalchemy import Connection, delete, insert, select, text, update

from keepwire.logs import log
from keepwire.settings.intake import TOKEN_SETTINGS, TokenKind, token_id
from keepwire.settings.server import Settings
from keepwire.settings.tenancy import Account, App, Plan
from keepwire.system import files
from keepwire.tenants import (
    actions,
    consequences,
    idempotency,
    invitations,
    passwords,
    roster_writer,
    schema,
    usage_report,
    used_names,
)
from keepwire.tenants.catalog import Catalog
from keepwire.tenants.consequences import CARELESS, Care
from keepwire.tenants.errors import Conflict, Invalid, NotFound, StoreDown
from keepwire.tenants.policy import AccountQuota, AppPolicy, under_plan
from keepwire.tenants.roster import RosterFile, roster_path
from keepwire.tenants.store import Store

Values = Mapping[str, Any]
MOST_APPS, MOST_SETTINGS = 1000, 2 * 1024 * 1024
_DAY = 86400


class Registry:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.store = Store(settings)
        self._plans = Catalog(Plan, schema.plans, settings.plans)
        self._accounts = Catalog(Account, schema.accounts, settings.accounts)
        self._apps = Catalog(App, schema.apps, settings.apps)
        self._thread = threading.local()

    def close(self) -> None:
        self.store.close()

    def is_read_only(self, entry: App | Account | Plan) -> bool:
        """Whether it comes from the settings file or variables."""
        if isinstance(entry, App):
            return entry.id in self._apps.fixed
        return entry.name in (self._accounts.fixed if isinstance(entry, Account) else self._plans.fixed)

    # Apps

    def apps(self, account: str | None = None) -> list[App]:
        with self.store.read() as db:
            return self._apps.find(db) if account is None else self._apps.find(db, account=account)

    def app(self, app_id: str) -> App:
        if app := self._apps.fixed.get(app_id):
            return app
        with self.store.read() as db:
            return self._apps.get(db, app_id)

    def policy(self, app: App) -> AppPolicy:
        """The app as its plan makes it."""
        if app.account is None:
            return AppPolicy(app, AccountQuota(), stored=True)
        with self.store.read() as db:
            return self._policy(db, app)

    def create_app(self, values: Values, *, actor: str, by_tenant: bool = False) -> App:
        """Generates the id, key and secret unless `values` has them."""
        with self._change() as db:
            app = self._add_app(db, values, actor)
            if by_tenant and app.account:
                self._check_growth(db, app.account, (0, 0))
            return app

    def create_first_app(self) -> App | None:
        """Only where there is no app, and the store has never had one."""
        had_app = select(schema.state.c.had_app)
        with self.store.read() as db:
            if self.settings.apps or db.scalar(had_app):
                return None
        with self._change(wait=False) as db:  # The workers' sockets are bound, but they have not started.
            return None if db.scalar(had_app) else self._add_app(db, {"name": "My app"}, "first start")

    def update_app(
        self, app_id: str, changes: Values, *, actor: str, by_tenant: bool = False, care: Care = CARELESS
    ) -> App:
        with self._change() as db:
            old = next(iter(self._apps.find(db, id=app_id)), None)  # One that is invalid can still be mended.
            tenant = old.account if by_tenant and old else None
            before = self._footprint(db, tenant) if tenant else (0, 0)
            app = self._apps.change(db, app_id, changes)
            if tenant:
                self._check_growth(db, tenant, before)
            if old is None or app.account != old.account:
                self._check_room(db, app.account)
            if old:
                care.check_version(old)
                care.check(consequences.of_app(self._policy(db, old), self._policy(db, app)))
            self._log(db, actor, "app.update", app_id, app.account, actions.describe(changes))
            return app

    def rotate_secret(self, app_id: str, overlap: float = _DAY, *, actor: str, care: Care = CARELESS) -> App:
        """The secret in use stays valid for `overlap` seconds. One from an earlier rotation ends now."""
        if not 0 <= overlap <= 365 * _DAY:
            raise Invalid(("overlap", "expected a time from 0 to 365 days"))
        until = datetime.now(UTC) + timedelta(seconds=overlap)
        with self._change() as db:
            old = self._apps.get(db, app_id)
            changes = {
                "secret": _random_text(32),
                "previous_secret": old.secret if overlap else None,
                "previous_secret_until": until if overlap else None,
            }
            app = self._apps.change(db, app_id, changes)
            care.check_version(old)
            care.check(consequences.of_rotation(old, overlap))
            self._log(db, actor, "app.rotate", app_id, app.account, f"overlap={overlap:.0f}s")
            return app

    def create_token(
        self, app_id: str, kind: TokenKind, *, actor: str, label: str | None = None
    ) -> tuple[str, str]:
        """A token for the intake: its id, and the token itself, of which only a hash is kept."""
        setting, token = TOKEN_SETTINGS[kind], f"kw{kind[0]}_{_random_text(40)}"
        with self._change() as db:
            app = self._apps.get(db, app_id)
            accounts = self._accounts.find(db, name=app.account) if app.account else []
            plans = [plan for each in accounts if each.plan for plan in self._plans.find(db, name=each.plan)]
            most = (under_plan(app, plans[0]) if plans else app).max_tokens
            if len(getattr(app, setting)) >= most:
                raise Conflict(f"this app may have no more {kind} tokens (max_tokens = {most})")
            names = {"token_names": app.token_names | {token: label}} if label else {}
            app = self._apps.change(db, app_id, {setting: [*getattr(app, setting), token], **names})
            name = token_id(getattr(app, setting)[-1])
            self._log(db, actor, "app.token.create", app_id, app.account, f"{kind} {name}")
            return name, token

    def revoke_token(self, app_id: str, name: str, *, actor: str) -> None:
        with self._change() as db:
            app = self._apps.get(db, app_id)
            held = {setting: getattr(app, setting) for setting in TOKEN_SETTINGS.values()}
            kept = {setting: tuple(t for t in held[setting] if token_id(t) != name) for setting in held}
            if kept == held:
                raise NotFound("this app has no token with that id")
            names = {key: label for key, label in app.token_names.items() if key != name}
            self._apps.change(db, app_id, {**kept, "token_names": names or None})
            self._log(db, actor, "app.token.revoke", app_id, app.account, name)

    def delete_app(self, app_id: str, *, actor: str) -> None:
        with self._change() as db:
            owner = next((app.account for app in self._apps.find(db, id=app_id)), None)
            self._remove_app(db, app_id, owner and self._identity(db, owner), actor)

    def _add_app(self, db: Connection, values: Values, actor: str) -> App:
        while self._apps.find(db, id=(app_id := str(10**8 + secrets.randbelow(9 * 10**8)))):
            pass
        generated = {"id": app_id, "key": _random_text(20), "secret": _random_text(32)}
        given = _given(values)
        defaults = self._terms(db, given.get("account")).plan.app_defaults
        app = self._apps.add(db, generated | defaults | given)
        self._check_room(db, app.account)
        db.execute(update(schema.state).values(had_app=True))
        self._log(db, actor, "app.create", app.id, app.account, actions.describe(given))
        return app

    def _remove_app(self, db: Connection, app_id: str, owner: str | None, actor: str) -> None:
        self._apps.remove(db, app_id)
        actions.record(db, actor, "app.delete", app_id, owner, "")

    def _policy(self, db: Connection, app: App) -> AppPolicy:
        return AppPolicy(app, self._terms(db, app.account), stored=True)

    def _terms(self, db: Connection, name: object) -> AccountQuota:
        """Without limits, if there is no such account."""
        for account in self._accounts.find(db, name=name) if isinstance(name, str) else ():
            return AccountQuota(account, next(iter(self._plans.find(db, name=account.plan or "")), None))
        return AccountQuota()

    def _apps_of(self, db: Connection, account: str) -> Iterator[App]:
        yield from self._apps.find(db, account=account)  # Read only if they are needed.

    def _check_room(self, db: Connection, name: str | None) -> None:
        """Runs once the app is in the account, in the transaction that a failure undoes."""
        if name is None:
            return
        accounts = self._accounts.find(db, name=name)
        if not accounts:
            raise Invalid(("account", f'there is no account "{name}"'))
        for plan in self._plans.find(db, name=accounts[0].plan or ""):
            if plan.max_apps is not None and len(self._apps.find(db, account=name)) > plan.max_apps:
                raise Conflict(
                    f'the plan "{plan.name}" allows "{name}" no more apps (max_apps = {plan.max_apps})'
                )

    def _footprint(self, db: Connection, account: str) -> tuple[int, int]:
        """The account's stored apps, and the size of their settings."""
        texts = self._apps.texts(db, account=account)
        return len(texts), sum(map(len, texts.values()))

    def _check_growth(self, db: Connection, account: str, before: tuple[int, int]) -> None:
        """Every worker holds every app, so a tenant whose plan has no `max_apps` still has a limit."""
        plans = self._plans.find(db, name=self._accounts.get(db, account).plan or "")
        if plans and plans[0].max_apps is not None:
            return
        apps, size = self._footprint(db, account)
        if apps > max(MOST_APPS, before[0]) or size > max(MOST_SETTINGS, before[1]):
            raise Conflict(
                f"unless its plan has max_apps, an account may make {MOST_APPS} apps, "
                f"with {MOST_SETTINGS // 1024} KB of settings in all"
            )

    # Accounts

    def accounts(self) -> list[Account]:
        with self.store.read() as db:
            return self._accounts.find(db)

    def account(self, name: str) -> Account:
        if account := self._accounts.fixed.get(name):
            return account
        with self.store.read() as db:
            return self._accounts.get(db, name)

    def create_account(self, values: Values, *, actor: str, password: str | None = None) -> Account:
        digest = None if password is None else passwords.digest(password)
        with self._change() as db:
            account = self._accounts.add(db, values)
            self._check_plan(db, account)
            self._forget_password(db, account.identity)  # Left by an account of the settings file.
            self._log(
                db, actor, "account.create", account.name, account.name, actions.describe(_given(values))
            )
            if digest:
                self._store_password(db, account, digest, actor)
            return account

    def update_account(self, name: str, changes: Values, *, actor: str, care: Care = CARELESS) -> Account:
        with self._change() as db:
            old = self._terms(db, name)
            account = self._accounts.change(db, name, changes)
            if "plan" in changes:
                self._check_plan(db, account)
            if old.account:
                care.check_version(old.account)
                care.check(consequences.of_terms(old, self._terms(db, name), self._apps_of(db, name)))
            self._log(db, actor, "account.update", name, name, actions.describe(changes))
            return account

    def renew_account(
        self,
        name: str,
        *,
        days: int | None = None,
        until: date | None = None,
        actor: str,
        care: Care = CARELESS,
    ) -> Account:
        """`days` count from the present expiry, or from today if that has passed."""
        if (days is None) == (until is None):
            raise Invalid(("", "a renewal needs either a number of days or a last day"))
        today = datetime.now(UTC).date()
        with self._change() as db:
            old = self._accounts.get(db, name)
            if days is not None:
                if not 0 < days <= 36500:
                    raise Invalid(("days", "expected 1 to 36500"))
                start = max(old.expires or today, today)
                until = start + min(timedelta(days), date.max - start)
            elif until and until < today:
                raise Invalid(("until", f"{until} has already passed"))
            account = self._accounts.change(db, name, {"expires": until})
            care.check_version(old)
            care.check(consequences.of_renewal(old, account))
            self._log(db, actor, "account.renew", name, name, f"expires={until}")
            return account

    def delete_account(self, name: str, *, with_apps: bool = False, actor: str) -> None:
        with self._change() as db:
            identity = self._identity(db, name)
            self._accounts.remove(db, name)
            self._forget_password(db, identity)
            apps = self._apps.texts(db, account=name)
            if apps and not with_apps:
                raise Conflict(
                    f'the account "{name}" still has apps ({len(apps)}); move or delete them first'
                )
            for app_id in apps:
                self._remove_app(db, app_id, identity, actor)
            actions.record(db, actor, "account.delete", name, identity, "")

    def set_password(self, name: str, password: str | None, *, actor: str) -> None:
        """Works for an account from the settings file too. None takes the password away."""
        digest = None if password is None else passwords.digest(password)
        with self._change() as db:
            self._store_password(db, self._accounts.get(db, name), digest, actor)

    def invite(self, name: str, *, actor: str) -> tuple[str, float]:
        """The secret of a link with which the tenant chooses a password, and when that expires."""
        with self._change() as db:
            identity = self._accounts.get(db, name).identity
            self._log(db, actor, "account.invite", name, name, "")
            return invitations.issue(db, identity, _stamp(self._digest(db, name)))

    def is_invited(self, name: str, secret: str) -> bool:
        with self.store.read() as db:
            return self._is_invited(db, name, secret)

    def accept_invitation(self, name: str, secret: str, password: str, *, actor: str) -> str | None:
        """Returns the new password's stamp, or None if the link is not good."""
        digest = passwords.digest(password)
        with self._change() as db:
            if not self._is_invited(db, name, secret):
                return None
            self._store_password(db, self._accounts.get(db, name), digest, actor)
            return _stamp(digest)

    def check_password(self, name: str, password: str) -> bool:
        with self.store.read() as db:
            digest = self._digest(db, name)
        return passwords.matches(digest, password)

    def password_stamp(self, name: str) -> str | None:
        """Identifies the current password. A login stores it, and is invalid once it no longer matches."""
        with self.store.read() as db:
            return _stamp(self._digest(db, name))

    def _is_invited(self, db: Connection, name: str, secret: str) -> bool:
        stamp = _stamp(self._digest(db, name))
        return any(
            invitations.is_open(db, each.identity, stamp, secret)
            for each in self._accounts.find(db, name=name)
        )

    def _digest(self, db: Connection, name: str) -> str | None:
        for account in self._accounts.find(db, name=name):
            digest: str | None = db.scalar(
                select(schema.passwords.c.hash).filter_by(account=account.identity)
            )
            return digest
        return None

    def _store_password(self, db: Connection, account: Account, digest: str | None, actor: str) -> None:
        self._forget_password(db, account.identity)
        if digest:
            db.execute(insert(schema.passwords).values(account=account.identity, hash=digest))
        self._log(db, actor, "account.password", account.name, account.name, "set" if digest else "removed")

    def _forget_password(self, db: Connection, identity: str) -> None:
        db.execute(delete(schema.passwords).filter_by(account=identity))
        invitations.end(db, identity)

    def _identity(self, db: Connection, account: str) -> str:
        return _holder(db, self._accounts, account).identity or account

    def _check_plan(self, db: Connection, account: Account) -> None:
        if account.plan and not self._plans.find(db, name=account.plan):
            raise Invalid(("plan", f'there is no plan "{account.plan}"'))

    # Plans

    def plans(self) -> list[Plan]:
        with self.store.read() as db:
            return self._plans.find(db)

    def plan(self, name: str) -> Plan:
        if plan := self._plans.fixed.get(name):
            return plan
        with self.store.read() as db:
            return self._plans.get(db, name)

    def create_plan(self, values: Values, *, actor: str) -> Plan:
        with self._change() as db:
            plan = self._plans.add(db, values)
            self._log(db, actor, "plan.create", plan.name, None, actions.describe(_given(values)))
            return plan

    def update_plan(self, name: str, changes: Values, *, actor: str, care: Care = CARELESS) -> Plan:
        with self._change() as db:
            found = self._plans.find(db, name=name)
            plan = self._plans.change(db, name, changes)
            for old in found:
                care.check_version(old)
                care.check(self._plan_consequences(db, old, plan))
            self._log(db, actor, "plan.update", name, None, actions.describe(changes))
            return plan

    def _plan_consequences(self, db: Connection, old: Plan, new: Plan) -> Iterator[str]:
        for account in self._accounts.find(db, plan=new.name):
            terms = AccountQuota(account, old), AccountQuota(account, new)
            yield from consequences.of_terms(*terms, self._apps_of(db, account.name))

    def delete_plan(self, name: str, *, actor: str) -> None:
        with self._change() as db:
            self._plans.remove(db, name)
            if users := self._accounts.texts(db, plan=name):
                raise Conflict(f'the plan "{name}" still has accounts ({len(users)}), such as "{min(users)}"')
            self._log(db, actor, "plan.delete", name, None, "")

    # Usage, and the log of admin actions

    def usage(
        self,
        *,
        account: str | None = None,
        app: str | None = None,
        since: date | None = None,
        until: date | None = None,
    ) -> usage_report.Report:
        """Both days are included."""
        with self.store.read() as db:
            of_account = None if account is None else _holder(db, self._accounts, account)
            of_app = None if app is None else _holder(db, self._apps, app)
        return usage_report.Report(self.store, of_account, of_app, since, until)

    def actions(
        self, *, account: str | None = None, limit: int = 100, before: int | None = None
    ) -> list[actions.AdminAction]:
        """Newest first. `before` is the last id of the page before."""
        with self.store.read() as db:
            return actions.latest(
                db, None if account is None else _holder(db, self._accounts, account), limit, before
            )

    def record_action(
        self, action: str, target: str, *, account: str | None = None, detail: str = "", actor: str
    ) -> None:
        """For what is done elsewhere, such as issuing a token."""
        with self.store.write() as db:
            self._log(db, actor, action, target, account, detail)

    def _log(
        self, db: Connection, actor: str, action: str, target: str, account: str | None, detail: str
    ) -> None:
        actions.record(db, actor, action, target, account and self._identity(db, account), detail)

    def note_fixed_names(self) -> None:
        """So that a stored entry which takes one of the settings' names later starts with nothing."""
        with self.store.write() as db:
            for catalog in (self._apps, self._accounts):
                for name in used_names.note_fixed(self.store, db, catalog.noun, catalog.fixed):
                    if not catalog.fixed[name].incarnation:
                        log.warning(
                            "this entry gets what a deleted one left, unless you set its incarnation",
                            kind=catalog.noun,
                            name=name,
                        )

    # The roster

    def store_id(self) -> str:
        with self.store.read() as db:
            return db.scalar(select(schema.state.c.store_id)) or ""

    def revision(self) -> str:
        return roster_writer.revision(self.store)

    def write_roster(self) -> None:
        """Raises OSError too."""
        roster_writer.write(roster_path(self.settings), self.store)

    def _roster(self, db: Connection) -> RosterFile:
        return roster_writer.roster_of(db.execute(text(roster_writer.QUERY)))

    # Transactions

    @contextmanager
    def together(self, *, undo: bool = False) -> Iterator[None]:
        """This thread's changes inside it are one transaction, in which each may still fail alone."""
        with self._change(undo=undo) as db:
            self._thread.db = db
            try:
                yield
            finally:
                self._thread.db = None

    @contextmanager
    def _change(self, *, undo: bool = False, wait: bool = True) -> Iterator[Connection]:
        if db := getattr(self._thread, "db", None):
            with db.begin_nested():
                yield db
            return
        # The new roster is on the disk before the commit, and in place after it.
        with ExitStack() as after_commit, self.store.write() as db:
            db.execute(update(schema.state).values(revision=secrets.token_hex(8)))
            idempotency.mark_applied(db)
            yield db
            if undo:
                db.rollback()
            else:
                after_commit.enter_context(self._new_roster(db))
        if wait and not undo:  # A client that met an unknown key would never try again.
            roster_writer.wait_for_workers(roster_path(self.settings))

    @contextmanager
    def _new_roster(self, db: Connection) -> Iterator[None]:
        path = roster_path(self.settings)
        with ExitStack() as draft:
            try:
                draft.enter_context(roster_writer.replacing(path, partial(self._roster, db)))
            except OSError as error:
                if files.stamp(path):
                    raise StoreDown(
                        f"nothing was changed, because {path} cannot be written: {error}"
                    ) from None
                # No server follows a roster here, as when a command only shares a database with one.
                log.warning("no roster was written on this machine", error=str(error))
            yield
            try:
                draft.close()
            except OSError as error:
                raise StoreDown(f"the change is stored, but workers do not have it yet: {error}") from None


def _holder(db: Connection, catalog: Catalog[App] | Catalog[Account], name: str) -> used_names.Holder:
    try:
        return used_names.Holder(name, catalog.get(db, name).identity)
    except NotFound:
        return used_names.Holder(name, None)


def _random_text(length: int) -> str:
    return "".join(secrets.choice(string.ascii_lowercase + string.digits) for _ in range(length))


def _stamp(digest: str | None) -> str | None:
    return digest and hashlib.sha256(digest.encode()).hexdigest()[:32]


def _given(values: Values) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
