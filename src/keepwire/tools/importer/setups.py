"""Tells which servers the sources are of, has each translated, and accounts for all that is left."""

import ipaddress
import re
from urllib.parse import urlsplit

from keepwire.tools.importer import apps, laravel, server, sockudo, soketi
from keepwire.tools.importer.options import GIVEN_TWICE, NO_EQUIVALENT, Findings, plain
from keepwire.tools.importer.sources import Sources

_DEMO_APPS = {("app-id", "app-key", "app-secret"), ("demo-app", "demo-key", "demo-secret")}
_PUBLISHED_SECRETS = {secret for _, _, secret in _DEMO_APPS}
_OURS_IN_LARAVEL = ("SOKETI_", "SOCKUDO_", "REVERB_", "PUSHER_")
_REASONS = {
    r"(soketi)?metrics": "/metrics is always on, on the console's port",
    r"(reverb|pusher)(host|port|scheme|appcluster)$": "clients use this; point them at keepwire",
    r"pathprefix": "set path_prefix if clients use one",
    r"ratelimiter": "rates are set for each app: see publish_rate, connect_rate and address_rate",
    r"(soketi)?shutdowngrace": "see drain_delay, drain_window and stop_grace",
    r"(soketi)?(db|database\.?)(mysql|postgres)": "that database is not needed once its apps are imported",
}


def translate(sources: Sources) -> Findings:
    findings, options = Findings(), sources.options
    names, kinds = options.names(), {service.kind for service in sources.services}
    if soketi.has_bare_variables(options) or any(re.match(r"SOKETI_|appManager\.", name) for name in names):
        kinds.add("soketi")
    if any(re.match(r"SOCKUDO_|app_manager\.", name) for name in names) or (
        "soketi" not in kinds and "APP_MANAGER_DRIVER" in names
    ):
        kinds.add("sockudo")
    of_soketi = soketi.translate(options, findings) if "soketi" in kinds else soketi.USUAL
    of_sockudo = sockudo.translate(options, findings) if "sockudo" in kinds else sockudo.USUAL
    for row in sources.rows:
        is_sockudos = "policy" in row or "max_client_events_per_second" in row
        apps.translate(row, of_sockudo if is_sockudos else of_soketi, findings)
    if any(name.startswith("REVERB_") for name in names):
        laravel.translate_reverb(options, findings)
    laravel.add_app(options, "PUSHER_APP_", findings)
    if findings.apps_elsewhere and not sources.rows:
        findings.urge(None, *findings.apps_elsewhere)
    server.settle(findings, sources.services)
    _published_secrets(findings)
    _private_webhooks(findings)
    _the_rest(sources, findings, has_server=bool(kinds & {"soketi", "sockudo"}))
    findings.notes.sort(key=lambda note: not note.action)
    return findings


def _published_secrets(findings: Findings) -> None:
    """A sample file's demo app often stays in place beside the real ones."""
    has_others = (
        findings.unreadable
        or findings.apps_elsewhere
        or any(app["secret"] not in _PUBLISHED_SECRETS for app in findings.apps)
    )
    for app in [app for app in findings.apps if app["secret"] in _PUBLISHED_SECRETS]:
        if has_others and (app["id"], app["key"], app["secret"]) in _DEMO_APPS:
            findings.apps.remove(app)
            if all(other["id"] != app["id"] for other in findings.apps):
                findings.notes = [note for note in findings.notes if note.app != app["id"]]
            findings.urge(
                app["id"], "secret", "left out: this is the demo app, whose secret anyone can look up"
            )
        else:
            reason = (
                "carried over, but anyone can look up this default; change it with `keepwire apps rotate`"
            )
            findings.urge(app["id"], "secret", reason)


def _private_webhooks(findings: Findings) -> None:
    """Stored apps' webhooks reach private addresses only where `webhook_networks` allows."""
    for app in findings.apps:
        for hook in app.get("webhooks", ()):
            try:
                host = urlsplit(hook["url"]).hostname or ""
            except ValueError:
                continue  # A bad URL is reported when the app is stored.
            try:
                private = not ipaddress.ip_address(host).is_global
            except ValueError:
                private = "." not in host or host.endswith((".local", ".internal", ".test", ".localhost"))
            if host and private:
                reason = "carried over, but a private address is reached only if webhook_networks allows it"
                findings.urge(app["id"], f"webhook to {host}", reason)


def _the_rest(sources: Sources, findings: Findings, *, has_server: bool) -> None:
    options, variables = sources.options, sources.variables
    findings.notes += [note for service in sources.services for note in service.notes]
    for name, doubt in variables.doubts.items():
        if options.was_wanted(name):
            findings.urge(None, name, doubt)
    for name in options.replaced():
        findings.urge(None, name, GIVEN_TWICE)
    # The rest of a Laravel project's variables are about its mail, queues and so on.
    in_laravel = bool(variables.values.keys() & {"APP_KEY", "APP_NAME"}) or not has_server
    for name in options.unread():
        if apps.looks_like_apps(options.peek(name)):
            findings.urge(None, name, f"left out: these look like apps, but belong under {apps.LIST}")
        elif not (in_laravel and name in variables.values) or name.startswith(_OURS_IN_LARAVEL):
            reasons = (reason for pattern, reason in _REASONS.items() if re.match(pattern, plain(name)))
            findings.note(None, name, next(reasons, NO_EQUIVALENT))
