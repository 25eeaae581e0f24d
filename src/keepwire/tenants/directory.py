"""Every tenant that a process knows, in memory, so that no request waits for the store."""

from collections.abc import Iterable, Iterator

from keepwire.settings.server import Settings
from keepwire.settings.tenancy import Account, App, Plan
from keepwire.tenants.tenant import Standing, Tenant


class Directory:
    """The file's tenants and the store's. Where an id, key or name is in both, the file's wins."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.by_id: dict[str, Tenant] = {}
        self.by_key: dict[str, Tenant] = {}
        self.standings: dict[str, Standing] = {}
        self.replace_stored((), (), ())

    def __iter__(self) -> Iterator[Tenant]:
        return iter(self.by_id.values())

    def replace_stored(
        self, plans: Iterable[Plan], accounts: Iterable[Account], apps: Iterable[App]
    ) -> list[Tenant]:
        """Returns the tenants that changed. One that is gone is returned too, disabled.

        Entries are compared by identity, so pass the same object for one that has not changed.
        """
        moved = self._replace_accounts(plans, accounts)
        before, changed = self.by_id, []
        self.by_id, self.by_key = {}, {}
        for stored, entries in ((False, self._settings.apps), (True, apps)):
            for app in entries:
                if app.id in self.by_id or app.key in self.by_key:
                    continue
                tenant = before.pop(app.id, None)
                if tenant is None:
                    tenant = Tenant(app, self._standing_of(app), stored)
                elif tenant.app is not app or app.account in moved:
                    tenant.update(app, self._standing_of(app), stored)
                    changed.append(tenant)
                self.by_id[app.id] = self.by_key[app.key] = tenant
        for tenant in before.values():
            tenant.update(tenant.app.model_copy(update={"enabled": False}), tenant.standing, tenant.stored)
        return [*changed, *before.values()]

    def _standing_of(self, app: App) -> Standing:
        if app.account is None:
            return Standing()
        # An account that has left the file must not leave its apps without limits.
        return self.standings.get(app.account) or Standing(Account(name=app.account, suspended=True))

    def _replace_accounts(self, plans: Iterable[Plan], accounts: Iterable[Account]) -> set[str]:
        """Returns the names of the accounts that came, went or changed."""
        plan_by_name = {plan.name: plan for plan in (*plans, *self._settings.plans)}
        wanted = {account.name: account for account in (*accounts, *self._settings.accounts)}
        moved = self.standings.keys() - wanted.keys()
        for name in moved:
            del self.standings[name]
        for name, account in wanted.items():
            standing = self.standings.get(name) or self.standings.setdefault(name, Standing())
            plan = plan_by_name.get(account.plan or "")
            before = standing.account, standing.plan
            if before[0] is not account or before[1] is not plan:
                standing.update(account, plan)
                if before[0] is not account or before[1] is not standing.plan:
                    moved.add(name)
        return moved
