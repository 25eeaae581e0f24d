"""Finds each server's apps among the sources, and the server settings that have an equivalent."""

import ipaddress
import re
from typing import Any
from urllib.parse import quote, urlsplit

from keepwire.tools.importer import apps
from keepwire.tools.importer.options import NO_EQUIVALENT, Findings, Note, Options, Unreadable, plain
from keepwire.tools.importer.sources import Sources

_APP_LIST = "app_manager.array.apps"
_SOKETI_APP_VARIABLES = {"MAX_CONNS": "max_connections", "USER_AUTHENTICATION": "enable_user_authentication"}
_SOKETI_SIZES = {
    "max_presence_members_per_channel": ("PRESENCE_MAX_MEMBERS", "presence.maxMembersPerChannel"),
    "max_presence_member_size_in_kb": ("PRESENCE_MAX_MEMBER_SIZE", "presence.maxMemberSizeInKb"),
    "max_channel_name_length": ("CHANNEL_LIMITS_MAX_NAME_LENGTH", "channelLimits.maxNameLength"),
    "max_event_name_length": ("EVENT_MAX_NAME_LENGTH", "eventLimits.maxNameLength"),
    "max_event_channels_at_once": ("EVENT_MAX_CHANNELS_AT_ONCE", "eventLimits.maxChannelsAtOnce"),
    "max_event_payload_in_kb": ("EVENT_MAX_SIZE_IN_KB", "eventLimits.maxPayloadInKb"),
    "max_event_batch_size": ("EVENT_MAX_BATCH_SIZE", "eventLimits.maxBatchSize"),
}
_SOCKUDO_VARIABLE_DEFAULTS = {
    "enabled": True,
    "max_connections": 100,
    "max_client_events_per_second": 100,
    "max_backend_events_per_second": 100,
    "max_read_requests_per_second": 100,
    "max_presence_members_per_channel": 100,
    "max_presence_member_size_in_kb": 100,
    "max_event_payload_in_kb": 100,
    "max_event_batch_size": 100,
}
_OURS_IN_LARAVEL = ("SOKETI_", "SOCKUDO_", "REVERB_", "PUSHER_")
_REASONS = {
    r"(soketi)?ssl": "give keepwire the same files as tls_cert and tls_key",
    r"(soketi)?metrics": "/metrics is always on, on the console's port",
    r"(reverb|pusher)(host|port|scheme|appcluster)$": "clients use this; point them at keepwire",
    r"pathprefix": "set path_prefix if clients use one",
    r"ratelimiter": "rates are set for each app: see publish_rate, connect_rate and address_rate",
    r"(soketi)?shutdowngrace": "see drain_delay, drain_window and stop_grace",
    r"(soketi)?(db|database\.?)(mysql|postgres)": "that database is not needed once its apps are imported",
}


def translate(sources: Sources) -> Findings:
    findings, options = Findings(), sources.options
    names = options.names()
    # Before Soketi 1.0, its variables had no prefix.
    prefix = "" if any(name.startswith("DEFAULT_APP_") for name in names) else "SOKETI_"
    is_soketi = not prefix or any(re.match(r"SOKETI_|appManager\.", name) for name in names)
    is_sockudo = any(re.match(r"SOCKUDO_|app_manager\.", name) for name in names) or (
        not is_soketi and "APP_MANAGER_DRIVER" in names
    )
    soketi, sockudo = apps.Context(False, 30), apps.Context(True, 3600)
    if is_soketi:
        soketi = _soketi(options, prefix, findings)
    if is_sockudo:
        sockudo = _sockudo(options, findings)
    if any(name.startswith("REVERB_") for name in names):
        _reverb(options, findings)
    _laravel_app(options, "PUSHER_APP_", findings)
    for row in sources.rows:
        theirs = "policy" in row or "max_client_events_per_second" in row
        apps.translate(row, sockudo if theirs else soketi, findings)
    if findings.apps_elsewhere and not sources.rows:
        findings.notes.append(findings.apps_elsewhere)
    _private_webhooks(findings)

    # The rest of a Laravel project's variables are about its mail, queues and so on.
    in_laravel = "APP_KEY" in sources.variables or "APP_NAME" in names or not (is_soketi or is_sockudo)
    for name in options.unread():
        if not (in_laravel and name in sources.variables) or name.startswith(_OURS_IN_LARAVEL):
            reasons = (reason for pattern, reason in _REASONS.items() if re.match(pattern, plain(name)))
            findings.notes.append(Note(None, name, next(reasons, NO_EQUIVALENT)))
    return findings


def _soketi(options: Options, prefix: str, findings: Findings) -> apps.Context:
    sizes = {
        name: options.number(prefix + variable, path) for name, (variable, path) in _SOKETI_SIZES.items()
    }
    timeout = options.number(f"{prefix}USER_AUTHENTICATION_TIMEOUT", "userAuthenticationTimeout")
    context = apps.Context(
        sockudo=False,
        auth_deadline=(timeout or 30_000) / 1000,
        sizes={name: size for name, size in sizes.items() if size is not None},
        cache_ttl=options.number(f"{prefix}CHANNEL_CACHE_TTL", "channelLimits.cacheTtl"),
        batch_webhooks=options.flag(f"{prefix}WEBHOOKS_BATCHING", "webhooks.batching.enabled"),
    )
    _common_server(options, prefix, "DB_REDIS_", findings)
    if path := options.text(f"{prefix}PATH_PREFIX", "pathPrefix"):
        findings.server["path_prefix"] = path
    if _keeps_apps_in_settings(options, prefix, findings):
        records = dict(enumerate(options.items(_APP_LIST)))
        if not records:
            records[0] = {"id": "app-id", "key": "app-key", "secret": "app-secret"}
        overrides = options.take_under(f"{_APP_LIST}.")
        for name, value in options.take_under(f"{prefix}DEFAULT_APP_").items():
            overrides[f"0.{_SOKETI_APP_VARIABLES.get(name, name.lower())}"] = value
        for path, value in overrides.items():
            index, _, name = path.partition(".")
            if not index.isdecimal() or not isinstance(record := records.setdefault(int(index), {}), dict):
                raise Unreadable("appManager.array.apps: expected a list of apps")
            # A rate has two spellings. With only one, a variable replaces the file's value.
            name = re.sub(r"_per_sec$", "_per_second", name).replace("_req_", "_requests_")
            record[name] = value
        for record in records.values():
            apps.translate(record, context, findings)
    return context


def _sockudo(options: Options, findings: Findings) -> apps.Context:
    context = apps.Context(
        sockudo=True,
        auth_deadline=options.number("USER_AUTHENTICATION_TIMEOUT") or 3600,
        batch_webhooks=options.flag("WEBHOOK_BATCHING_ENABLED", "webhooks.batching.enabled"),
    )
    _common_server(options, "", "DATABASE_REDIS_", findings)
    if size := options.number("WEBSOCKET_MAX_PAYLOAD_KB"):
        findings.server["max_message_size"] = int(size * 1024)
    records = options.items(_APP_LIST) if _keeps_apps_in_settings(options, "", findings) else []
    if all(options.take(f"SOCKUDO_DEFAULT_APP_{name}") for name in ("ID", "KEY", "SECRET")):
        if records:
            reason = "left out: as in Sockudo, SOCKUDO_DEFAULT_APP_* replaces the file's apps"
            findings.notes.append(Note(None, _APP_LIST, reason))
        given = {name.lower(): value for name, value in options.take_under("SOCKUDO_DEFAULT_APP_").items()}
        given.setdefault("enable_client_messages", options.take("SOCKUDO_ENABLE_CLIENT_MESSAGES"))
        for name in sorted(_SOCKUDO_VARIABLE_DEFAULTS.keys() - given.keys() - {"enabled"}):
            findings.notes.append(
                Note(given["id"], name, "not set, so Sockudo's default of 100 is carried over")
            )
        records = [_SOCKUDO_VARIABLE_DEFAULTS | given]
    for record in records:
        apps.translate(record, context, findings)
    return context


def _keeps_apps_in_settings(options: Options, prefix: str, findings: Findings) -> bool:
    names = f"{prefix}APP_MANAGER_DRIVER", "app_manager.driver"
    driver = (options.text(*names) or "array").strip().lower()
    if driver not in ("array", "memory"):
        reason = f"the apps are in {driver}; give its URL, a dump or a JSON list of them too"
        findings.apps_elsewhere = Note(None, options.spelling(*names), reason)
    return driver in ("array", "memory")


def _common_server(options: Options, prefix: str, redis_prefix: str, findings: Findings) -> None:
    _listener(options, (f"{prefix}HOST", "host"), (f"{prefix}PORT", "port"), 6001, findings)
    if options.flag(f"{prefix}DEBUG", "debug"):
        findings.server["verbose"] = True
    names = f"{prefix}ADAPTER_DRIVER", "adapter.driver"
    adapter = (options.text(*names) or "local").strip().lower()
    if adapter == "redis":
        findings.server["redis"] = _redis_url(options, prefix + redis_prefix)
    elif adapter != "local":
        findings.notes.append(
            Note(None, options.spelling(*names), "nodes share channels only through `redis`")
        )


def _listener(
    options: Options, host: tuple[str, ...], port: tuple[str, ...], usual_port: int, findings: Findings
) -> None:
    """Those servers listen on every address unless told, and keepwire only on loopback."""
    findings.server.setdefault("host", options.text(*host) or "0.0.0.0")
    findings.server.setdefault("port", int(options.number(*port) or usual_port))


def _redis_url(options: Options, prefix: str) -> str:
    def part(name: str) -> str:
        return options.text(prefix + name.upper(), f"database.redis.{name}") or ""

    user, password, host = quote(part("username"), safe=""), quote(part("password"), safe=""), part("host")
    login = f"{user}:{password}@" if user or password else ""
    built = f"redis://{login}{host or '127.0.0.1'}:{part('port') or 6379}/{part('db') or 0}"
    return options.text("REDIS_URL") or built


def _reverb(options: Options, findings: Findings) -> None:
    _listener(options, ("REVERB_SERVER_HOST",), ("REVERB_SERVER_PORT",), 8080, findings)
    if path := options.text("REVERB_SERVER_PATH"):
        findings.server["path_prefix"] = path
    for ours, theirs in (("max_message_size", "MAX_MESSAGE_SIZE"), ("ping_interval", "PING_INTERVAL")):
        if number := options.number(f"REVERB_APP_{theirs}"):
            findings.server[ours] = int(number)
    if options.flag("REVERB_SCALING_ENABLED"):
        findings.server["redis"] = _redis_url(options, "REDIS_")
    if (app := _laravel_app(options, "REVERB_APP_", findings)) is None:
        return
    connections = options.number("REVERB_APP_MAX_CONNECTIONS") or 0
    app["max_connections"] = int(connections) if connections > 0 else None
    if size := options.number("REVERB_MAX_REQUEST_SIZE"):
        app["max_event_size"] = int(size)
    senders = options.text("REVERB_APP_ACCEPT_CLIENT_EVENTS_FROM") or "members"
    app["client_events"] = senders in ("members", "all")
    if senders == "all":
        reason = "only subscribers of private and presence channels may send client events"
        findings.notes.append(Note(app["id"], "REVERB_APP_ACCEPT_CLIENT_EVENTS_FROM", reason))
    count, seconds = (
        options.number(f"REVERB_APP_RATE_LIMIT_{n}") or 60 for n in ("MAX_ATTEMPTS", "DECAY_SECONDS")
    )
    if options.flag("REVERB_APP_RATE_LIMITING_ENABLED"):
        app |= apps.frame_limit(count, seconds)
    reason = "config/reverb.php is not read; set allowed_origins, and add any further apps, by hand"
    findings.notes.append(Note(app["id"], "allowed_origins", reason))


def _laravel_app(options: Options, prefix: str, findings: Findings) -> dict[str, Any] | None:
    """Laravel's template has these variables, left empty, whether or not they are used."""
    if not any(options.take(prefix + name) for name in ("ID", "KEY", "SECRET")):
        return None
    try:
        app = apps.credentials(options, prefix)
    except Unreadable as error:
        findings.unreadable.append((str(options.take(f"{prefix}ID") or "?"), str(error)))
        return None
    # A project's variables often repeat the credentials of the server beside it.
    if not any(app.items() <= other.items() for other in findings.apps):
        findings.apps.append(app)
    return app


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
                findings.notes.append(Note(app["id"], f"webhook to {host}", reason))
