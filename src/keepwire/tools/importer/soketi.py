"""Soketi's settings. Its variables start with SOKETI_, or before 1.0 with nothing."""

import re
from typing import Any

from keepwire.tools.importer import apps, redis, server
from keepwire.tools.importer.options import Findings, Options, Unreadable, plain

_APP_VARIABLES = {"MAX_CONNS": "max_connections", "USER_AUTHENTICATION": "enable_user_authentication"}
_SIZES = {
    "max_presence_members_per_channel": ("PRESENCE_MAX_MEMBERS", "presence.maxMembersPerChannel"),
    "max_presence_member_size_in_kb": ("PRESENCE_MAX_MEMBER_SIZE", "presence.maxMemberSizeInKb"),
    "max_channel_name_length": ("CHANNEL_LIMITS_MAX_NAME_LENGTH", "channelLimits.maxNameLength"),
    "max_event_name_length": ("EVENT_MAX_NAME_LENGTH", "eventLimits.maxNameLength"),
    "max_event_channels_at_once": ("EVENT_MAX_CHANNELS_AT_ONCE", "eventLimits.maxChannelsAtOnce"),
    "max_event_payload_in_kb": ("EVENT_MAX_SIZE_IN_KB", "eventLimits.maxPayloadInKb"),
    "max_event_batch_size": ("EVENT_MAX_BATCH_SIZE", "eventLimits.maxBatchSize"),
}
_DEMO = {"id": "app-id", "key": "app-key", "secret": "app-secret"}
USUAL = apps.Context(sockudo=False, auth_deadline=30, cache_ttl=3600)


def has_bare_variables(options: Options) -> bool:
    names = options.names()
    has_app = any(name.startswith("SOKETI_DEFAULT_APP_") for name in names)
    return not has_app and any(name.startswith("DEFAULT_APP_") for name in names)


def translate(options: Options, findings: Findings) -> apps.Context:
    prefix = "" if has_bare_variables(options) else "SOKETI_"
    if not prefix:
        options.add_variables(options.take_under("SOKETI_"))
    sizes = {name: options.number(prefix + variable, path) for name, (variable, path) in _SIZES.items()}
    timeout = options.number(f"{prefix}USER_AUTHENTICATION_TIMEOUT", "userAuthenticationTimeout")
    context = apps.Context(
        sockudo=False,
        auth_deadline=timeout / 1000 if timeout else USUAL.auth_deadline,
        sizes={name: size for name, size in sizes.items() if size is not None},
        cache_ttl=options.number(f"{prefix}CHANNEL_CACHE_TTL", "channelLimits.cacheTtl") or USUAL.cache_ttl,
        batch_webhooks=options.flag(f"{prefix}WEBHOOKS_BATCHING", "webhooks.batching.enabled"),
    )
    server.read_listener(options, prefix, findings)
    if server.uses_redis(options, prefix, findings):
        findings.server["redis"] = redis.of_soketi(options, prefix, findings)
    if path := options.text(f"{prefix}PATH_PREFIX", "pathPrefix"):
        findings.server["path_prefix"] = path
    if server.keeps_apps_in_settings(options, prefix, findings):
        for record in _records(options, prefix, findings):
            apps.translate(record, context, findings)
    return context


def _records(options: Options, prefix: str, findings: Findings) -> list[Any]:
    records = dict(enumerate(apps.listed(options, findings)))
    is_listed = bool(records)
    overrides = options.take_under(f"{apps.LIST}.")
    for name, value in options.take_under(f"{prefix}DEFAULT_APP_").items():
        overrides[f"0.{_APP_VARIABLES.get(name, name.lower())}"] = value
    for path, value in overrides.items():
        index, _, name = path.partition(".")
        if not index.isdecimal() or not isinstance(record := records.setdefault(int(index), {}), dict):
            raise Unreadable("appManager.array.apps: expected a list of apps")
        # A rate has two spellings. With only one, a variable replaces the file's value.
        name = re.sub(r"_per_sec$", "_per_second", name).replace("_req_", "_requests_")
        record[name] = value
    if not is_listed and not _complete_default_app(records.setdefault(0, {}), options, prefix, findings):
        del records[0]
    return list(records.values())


def _complete_default_app(record: dict[str, Any], options: Options, prefix: str, findings: Findings) -> bool:
    """Soketi fills in its demo app's credentials. Those are public, so its secret is never taken."""
    written = {plain(name): str(value) for name, value in record.items() if plain(name) in _DEMO}
    laravel = {name: options.take(f"PUSHER_APP_{name.upper()}") for name in _DEMO}
    missing = [f"{prefix}DEFAULT_APP_{name.upper()}" for name in _DEMO if name not in written]
    if record and all(laravel.values()) and written.items() <= laravel.items():
        record |= laravel
        for variable in missing:
            findings.note(laravel["id"], variable, "not set, so it was taken from PUSHER_APP_*")
    elif "secret" in written:
        record |= _DEMO | written
        for variable in missing:
            findings.note(record["id"], variable, "not set, so Soketi's default is carried over")
    elif written:
        why = f"{missing[-1]} is not set, so Soketi used a secret that anyone can look up; set one"
        findings.unreadable.append((written.get("id", _DEMO["id"]), why))
    else:
        reason = "not set, so Soketi ran its public demo app, which is left out"
        findings.no_apps = f"{prefix}DEFAULT_APP_SECRET is {reason}; `keepwire apps create` makes an app"
        if record:
            findings.urge(None, f"{prefix}DEFAULT_APP_SECRET", f"{reason} with its settings")
    return "secret" in map(plain, record)
