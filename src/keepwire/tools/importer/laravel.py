"""A Laravel project's variables: Reverb's, and the credentials for Pusher."""

from typing import Any

from keepwire.tools.importer import apps, redis
from keepwire.tools.importer.options import Findings, Options, Unreadable


def translate_reverb(options: Options, findings: Findings) -> None:
    findings.server.setdefault("host", options.text("REVERB_SERVER_HOST") or "0.0.0.0")
    findings.server.setdefault("port", int(options.number("REVERB_SERVER_PORT") or 8080))
    if path := options.text("REVERB_SERVER_PATH"):
        findings.server["path_prefix"] = path
    for ours, theirs in (("max_message_size", "MAX_MESSAGE_SIZE"), ("ping_interval", "PING_INTERVAL")):
        if number := options.number(f"REVERB_APP_{theirs}"):
            findings.server[ours] = int(number)
    if options.flag("REVERB_SCALING_ENABLED"):
        findings.server["redis"] = redis.of_reverb(options)
    if (app := add_app(options, "REVERB_APP_", findings)) is None:
        return
    connections = options.number("REVERB_APP_MAX_CONNECTIONS") or 0
    app["max_connections"] = int(connections) if connections > 0 else None
    if size := options.number("REVERB_MAX_REQUEST_SIZE"):
        app["max_event_size"] = int(size)
    senders = options.text("REVERB_APP_ACCEPT_CLIENT_EVENTS_FROM") or "members"
    app["client_events"] = senders in ("members", "all")
    if senders == "all":
        reason = "only subscribers of private and presence channels may send client events"
        findings.urge(app["id"], "REVERB_APP_ACCEPT_CLIENT_EVENTS_FROM", reason)
    count, seconds = (
        options.number(f"REVERB_APP_RATE_LIMIT_{n}") or 60 for n in ("MAX_ATTEMPTS", "DECAY_SECONDS")
    )
    if options.flag("REVERB_APP_RATE_LIMITING_ENABLED"):
        app |= apps.frame_limit(count, seconds)
    elif app["client_events"]:
        findings.urge(app["id"], "REVERB_APP_RATE_LIMITING_ENABLED", apps.WAS_UNLIMITED)
    reason = "config/reverb.php is not read; set allowed_origins, and add any further apps, by hand"
    findings.urge(app["id"], "allowed_origins", reason)


def add_app(options: Options, prefix: str, findings: Findings) -> dict[str, Any] | None:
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
