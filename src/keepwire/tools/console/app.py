"""The console's routes, put together."""

from functools import cache
from typing import Any

from fastapi import FastAPI
from starlette.types import ASGIApp

from keepwire import __version__
from keepwire.tools.console import repeats
from keepwire.tools.console.errors import Failure, handle_errors
from keepwire.tools.console.guard import Guard
from keepwire.tools.console.pages import pages
from keepwire.tools.console.routes import (
    accounts,
    apps,
    inspect,
    live,
    logins,
    monitoring,
    operator_webhooks,
    records,
    telemetry,
)
from keepwire.tools.console.services import Services

API = "/api/v1"


def create_app(services: Services) -> ASGIApp:
    app = FastAPI(
        title="keepwire",
        version=__version__,
        openapi_url=f"{API}/openapi.json",
        docs_url=None,  # Both viewers load their scripts from other hosts.
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        responses={"default": {"model": Failure, "description": "Why the request failed"}},
    )
    app.state.services = services
    handle_errors(app, services.refusals)
    app.include_router(monitoring.router)
    for module in (live, inspect, apps, accounts, operator_webhooks, records, logins, telemetry):
        app.include_router(module.router, prefix=API)
    app.include_router(pages())
    _describe_idempotency(app)
    return Guard(app, services)


def _describe_idempotency(app: FastAPI) -> None:
    """The guard handles the header, so no route declares it."""
    describe, schema = app.openapi, {"type": "string", "maxLength": repeats.MAX_KEY}
    meaning = "A repeat with the same key gets the first answer, and changes nothing more."
    header = {"name": repeats.HEADER, "in": "header", "description": meaning, "schema": schema}

    @cache
    def openapi() -> dict[str, Any]:
        document = describe()
        for operations in document["paths"].values():
            for method, operation in operations.items():
                if method != "get" and "security" in operation:
                    operation.setdefault("parameters", []).append(header)
        return document

    app.openapi = openapi  # type: ignore[method-assign]
