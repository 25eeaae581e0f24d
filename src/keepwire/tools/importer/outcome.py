"""Stores the apps that were found, in one transaction."""

from typing import Any, Literal, NamedTuple

from pydantic import ValidationError

from keepwire.settings.errors import explain
from keepwire.settings.tenancy import App
from keepwire.tenants.errors import Conflict, Invalid, ReadOnly
from keepwire.tenants.mending import mend
from keepwire.tenants.registry import Registry
from keepwire.tools.importer.options import Findings


class Outcome(NamedTuple):
    id: str
    result: Literal["created", "updated", "unchanged", "kept", "refused"]
    detail: str = ""


def store(
    registry: Registry, findings: Findings, *, account: str | None, overwrite: bool, dry_run: bool, actor: str
) -> list[Outcome]:
    present = {app.id: app for app in registry.apps()}
    outcomes, seen = [], set()
    with registry.together(undo=dry_run):
        for values in findings.apps:
            values = values | ({"account": account} if account else {})
            try:
                if values["id"] in seen:
                    raise Conflict("an earlier app among the sources has this id")
                seen.add(values["id"])
                outcomes.append(_store_one(registry, values, present.get(values["id"]), overwrite, actor))
            except (Conflict, Invalid, ReadOnly) as error:
                outcomes.append(Outcome(values["id"], "refused", str(error).replace("\n", "; ")))
    return outcomes + [Outcome(app_id, "refused", why) for app_id, why in findings.unreadable]


def _store_one(
    registry: Registry, values: dict[str, Any], present: App | None, overwrite: bool, actor: str
) -> Outcome:
    if present is None:
        app = registry.create_app(values, actor=actor)
        return Outcome(app.id, "created", "" if app.enabled else "disabled, as it was")
    values = mend(App, values, present.model_dump(mode="json"))  # As it would be stored.
    try:
        wanted = App.model_validate({name: value for name, value in values.items() if value is not None})
    except ValidationError as error:
        raise Invalid(*explain(error, App)) from None
    changes = {
        name: value for name, value in values.items() if getattr(wanted, name) != getattr(present, name)
    }
    if not changes:
        return Outcome(present.id, "unchanged")
    if not overwrite:
        # The difference may be a secret that was rotated since, which a repeat must not bring back.
        return Outcome(present.id, "kept", f"differs in {', '.join(changes)}; --overwrite replaces that")
    registry.update_app(present.id, changes, actor=actor)
    return Outcome(present.id, "updated", ", ".join(changes))
