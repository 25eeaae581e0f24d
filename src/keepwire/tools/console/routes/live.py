"""What is happening now, and what has been. A figure that cannot be had is null, never zero."""

import asyncio
import time
from collections.abc import Iterable
from typing import Annotated

from fastapi import APIRouter, Query, Response

from keepwire.certificates.names import named_address
from keepwire.tenants.errors import NotFound
from keepwire.tools.console.access import Operator, OwnApp, Scope, SignedIn
from keepwire.tools.console.charts import Chart, Span
from keepwire.tools.console.monitor import health_of
from keepwire.tools.console.routes.monitoring import as_json
from keepwire.tools.console.sampler import unused_app
from keepwire.tools.console.services import Console
from keepwire.tools.console.workers import Json, Unanswered

router = APIRouter(tags=["figures"])

Since = Annotated[int, Query(description="Leaves out points before this Unix time.")]


@router.get("/health")
async def show_health(_: Operator, console: Console) -> Response:
    """/stats without the apps, from the reading that all pages share."""
    return as_json(health_of(await console.sampler.recent(), await console.ask("status"), console.settings))


@router.get("/endpoint")
async def show_endpoint(_: SignedIn, console: Console) -> dict[str, str | None]:
    """Where clients connect: the setting `public_url`, or else the TLS port, or else the first listener."""
    settings = console.settings
    if settings.public_url:
        return {"url": settings.public_url}
    listeners = (await console.sampler.recent()).keeper.get("addresses", {})
    if tls := listeners.get("tls"):
        named = await asyncio.to_thread(named_address, settings, tls[0])
        return {"url": f"https://{named}{settings.path_prefix}"}
    addresses = listeners.get("public", ())
    address = next((address for address in addresses if not address.startswith("unix:")), None)
    return {"url": address and f"http://{address}{settings.path_prefix}"}


@router.get("/activity")
async def show_activity(account: Scope, console: Console) -> Response:
    """Connections, channels and messages a second: in all, and for each app that has been used."""
    own = await _app_identities(account, console)
    sample, rates = await console.sampler.recent(), await console.ask("rates")
    if sample.error:
        raise Unanswered(sample.error)
    shown = {identity: app for identity, app in sample.apps.items() if own is None or identity in own}
    apps = {
        app["app_id"]: {
            "connections": app["connections"],
            "channels": app["occupancy"]["channels"],
            "messages": None if rates is None else round(rates.get(identity, 0), 2),
        }
        for identity, app in shown.items()
    }
    totals: Json = {name: sum(app[name] for app in apps.values()) for name in ("connections", "channels")}
    totals["messages"] = (
        None if rates is None else round(sum(rates.get(identity, 0) for identity in shown), 2)
    )
    return as_json({"totals": totals, "apps": apps})


@router.get("/charts")
async def show_charts(account: Scope, console: Console, span: Span = "30m", since: Since = 0) -> Chart:
    owner = await asyncio.to_thread(_owner, account, console)
    return await _chart(console, span, await _app_identities(account, console), since, owner)


@router.get("/apps/{app_id}/charts")
async def show_app_charts(app: OwnApp, console: Console, span: Span = "30m", since: Since = 0) -> Chart:
    return await _chart(console, span, [app.identity], since, f"app:{app.identity}")


@router.get("/apps/{app_id}/stats")
async def show_app_stats(app: OwnApp, console: Console) -> Response:
    """The app's entry of /stats, with its `messages` a second."""
    sample, rates = await console.sampler.recent(), await console.ask("rates")
    if sample.error:
        raise Unanswered(sample.error)
    messages = None if rates is None else round(rates.get(app.identity, 0), 2)
    return as_json((sample.apps.get(app.identity) or unused_app(app.id)) | {"messages": messages})


async def _app_identities(account: str | None, console: Console) -> set[str] | None:
    if account is None:
        return None
    return {app.identity for app in await asyncio.to_thread(console.registry.apps, account)}


def _owner(account: str | None, console: Console) -> str:
    try:
        return "" if account is None else f"account:{console.registry.account(account).identity}"
    except NotFound:
        return "account:"


async def _chart(console: Console, span: Span, apps: Iterable[str] | None, since: int, owner: str) -> Chart:
    return await asyncio.to_thread(console.charts.read, time.time(), span, apps, since, owner)
