"""Every app that a process knows, in memory, so that no request waits for the store."""

from collections.abc import Iterable, Iterator

from keepwire.settings.server import Settings
from keepwire.settings.tenancy import Account, App, Plan
from keepwire.tenants.policy import AccountQuota, AppPolicy

Changes = Iterator[AppPolicy | None]  # A policy that has just changed, or None: only a place to pause.


class Directory:
    """The apps of the settings file and the store. Where an id, key or name is in both, the file's wins."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.by_id: dict[str, AppPolicy] = {}
        self.by_key: dict[str, AppPolicy] = {}
        self.by_identity: dict[str, AppPolicy] = {}
        self.quotas: dict[str, AccountQuota] = {}
        self.replace_stored((), (), ())

    def __iter__(self) -> Iterator[AppPolicy]:
        return iter(self.by_id.values())

    def owner_of(self, identity: str) -> str:
        """Who pays for an app, which may have been deleted."""
        policy = self.by_identity.get(identity)
        return policy.owner if policy else f"app:{identity}"

    def replace_stored(
        self, plans: Iterable[Plan], accounts: Iterable[Account], apps: Iterable[App]
    ) -> list[AppPolicy]:
        """Returns the policies that changed. One that is gone is returned too, disabled.

        Entries are compared with `is`, so pass the same object for one that has not changed.
        """
        return list(filter(None, self.replace_in_steps(plans, accounts, apps)))

    def replace_in_steps(
        self, plans: Iterable[Plan], accounts: Iterable[Account], apps: Iterable[App]
    ) -> Changes:
        """As `replace_stored`. The old tables stay in use until the new ones are whole."""
        moved: set[str] = set()
        yield from self._replace_accounts(plans, accounts, moved)
        before = self.by_identity.copy()
        by_id: dict[str, AppPolicy] = {}
        by_key: dict[str, AppPolicy] = {}
        by_identity: dict[str, AppPolicy] = {}
        for stored, entries in ((False, self._settings.apps), (True, apps)):
            for app in entries:
                if app.id in by_id or app.key in by_key:
                    continue
                policy, changed = before.pop(app.identity, None), None
                if policy is None:
                    policy = AppPolicy(app, self._quota_of(app), stored)
                elif app.account in moved or not policy.is_of(app):
                    policy.update(app, self._quota_of(app), stored)
                    changed = policy
                by_id[app.id] = by_key[app.key] = by_identity[policy.identity] = policy
                yield changed
        self.by_id, self.by_key, self.by_identity = by_id, by_key, by_identity
        for policy in before.values():
            policy.update(policy.settings.model_copy(update={"enabled": False}), policy.quota, policy.stored)
            yield policy

    def _quota_of(self, app: App) -> AccountQuota:
        if app.account is None:
            return AccountQuota()
        # An account that has left the file must not leave its apps without limits.
        return self.quotas.get(app.account) or AccountQuota(
            Account.model_construct(name=app.account, suspended=True)
        )

    def _replace_accounts(
        self, plans: Iterable[Plan], accounts: Iterable[Account], moved: set[str]
    ) -> Iterator[None]:
        """Adds to `moved` the names of the accounts that came, went or changed."""
        plan_by_name = {plan.name: plan for plan in (*plans, *self._settings.plans)}
        wanted: dict[str, Account] = {}
        for account in (*accounts, *self._settings.accounts):
            wanted[account.name] = account
            yield
        for name in self.quotas.keys() - wanted.keys():
            del self.quotas[name]
            moved.add(name)
        for name, account in wanted.items():
            quota = self.quotas.get(name)
            if quota is None or quota.identity != account.identity:
                quota = self.quotas[name] = AccountQuota()
            plan = plan_by_name.get(account.plan or "")
            before = quota.account, quota.plan
            if before[0] is not account or before[1] is not plan:
                quota.update(account, plan)
                if before[0] is not account or before[1] is not quota.plan:
                    moved.add(name)
            yield
