"""What `keepwire serve` does to the store before any worker starts."""

from contextlib import closing

from keepwire.logs import log
from keepwire.settings.server import Settings
from keepwire.settings.tenancy import App
from keepwire.tenants.errors import StoreDown
from keepwire.tenants.registry import Registry
from keepwire.tenants.roster import roster_path
from keepwire.tenants.sync import Sync


def prepare(settings: Settings) -> App | None:
    """Readies the store and the roster. Returns the first app if it made one. Raises StoreError."""
    with closing(Registry(settings)) as registry:
        try:
            app = registry.create_first_app()
            registry.write_roster()
            registry.note_fixed_names()
            Sync(settings, registry.store).move_usage()
        except (StoreDown, OSError) as error:
            if not roster_path(settings).exists():
                raise StoreDown(str(error)) from None
            log.warning("the tenant store is down; starting with the apps last seen", error=str(error))
            return None
        return app
