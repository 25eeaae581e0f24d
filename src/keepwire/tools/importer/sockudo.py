"""Sockudo's settings. Only the variables for its one app have a prefix."""

from typing import Any

from keepwire.tools.importer import apps, redis, server
from keepwire.tools.importer.options import Findings, Options

_APP = "SOCKUDO_DEFAULT_APP_"
_HUNDRED_UNLESS_SET = (
    "max_backend_events_per_second",
    "max_client_events_per_second",
    "max_connections",
    "max_event_batch_size",
    "max_event_payload_in_kb",
    "max_presence_member_size_in_kb",
    "max_presence_members_per_channel",
    "max_read_requests_per_second",
)
USUAL = apps.Context(sockudo=True, auth_deadline=3600, batch_webhooks=True)


def translate(options: Options, findings: Findings) -> apps.Context:
    timeout = options.number("USER_AUTHENTICATION_TIMEOUT", "user_authentication_timeout")
    context = apps.Context(
        sockudo=True,
        auth_deadline=timeout or USUAL.auth_deadline,
        batch_webhooks=options.flag("WEBHOOK_BATCHING_ENABLED", "webhooks.batching.enabled", default=True),
    )
    server.read_listener(options, "", findings)
    if server.uses_redis(options, "", findings):
        findings.server["redis"] = redis.of_sockudo(options, findings)
    if size := options.number("WEBSOCKET_MAX_PAYLOAD_KB", "websocket_max_payload_kb"):
        findings.server["max_message_size"] = int(size * 1024)
    server.keeps_apps_in_settings(options, "", findings)  # If not, it copies the file's into its database.
    for record in _records(options, findings):
        apps.translate(record, context, findings)
    return context


def _records(options: Options, findings: Findings) -> list[Any]:
    records, skipped_by = apps.listed(options, findings), None
    if options.flag("SOCKUDO_SKIP_INLINE_APPS"):
        skipped_by = "SOCKUDO_SKIP_INLINE_APPS"
    if not options.flag("APP_MANAGER_REGISTER_INLINE_APPS", default=True):
        skipped_by = "APP_MANAGER_REGISTER_INLINE_APPS"
    has_own = any(options.take(_APP + name) for name in ("ID", "KEY", "SECRET"))
    if has_own or not options.flag(f"{_APP}ENABLED", default=True):
        skipped_by = f"{_APP}*"
    if skipped_by and records:
        findings.note(None, apps.LIST, f"left out, as in Sockudo, because of {skipped_by}")
        findings.no_apps = f"{skipped_by} makes Sockudo skip the file's apps"
    if has_own:
        return [_app_from_variables(options, findings)]
    return [] if skipped_by else records


def _app_from_variables(options: Options, findings: Findings) -> dict[str, Any]:
    record = {name.lower(): value for name, value in options.take_under(_APP).items()}
    record.setdefault("enabled", True)
    record.setdefault("enable_client_messages", options.take("SOCKUDO_ENABLE_CLIENT_MESSAGES"))
    for name in _HUNDRED_UNLESS_SET:
        if name not in record:
            record[name] = 100
            tell = findings.urge if name == "max_connections" else findings.note
            tell(record.get("id"), name, "not set, so Sockudo's default of 100 is carried over")
    return record
