"""Translates one app of Soketi or Sockudo, whose fields are nearly the same, in any of their spellings."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

from keepwire.settings.tenancy import App, WebhookKind
from keepwire.tools.importer.options import (
    NO_EQUIVALENT,
    Findings,
    Note,
    Options,
    Unreadable,
    from_json,
    plain,
)

LIST = "app_manager.array.apps"
WAS_UNLIMITED = "client events were unlimited; a socket may now send 20 messages a second (frame_rate)"
# Each row: our setting, the factor that converts their unit to ours, and their names.
_SIZES = (
    ("max_presence_members", 1, "max_presence_members_per_channel"),
    ("max_member_size", 1024, "max_presence_member_size_in_kb"),
    ("max_event_size", 1024, "max_event_payload_in_kb"),
    ("max_batch", 1, "max_event_batch_size"),
)
_FIXED = {"max_channel_name_length": 200, "max_event_name_length": 200, "max_event_channels_at_once": 100}
_RATES = {
    "publish_rate": ("max_backend_events_per_second", "max_backend_events_per_sec"),
    "read_rate": ("max_read_requests_per_second", "max_read_req_per_sec"),
    "frame_rate": ("max_client_events_per_second", "max_client_events_per_sec"),
}
_BURST = App.model_construct(id="", key="", secret="").frame_burst
_MOST_IN_BATCH = 1000


@dataclass
class Context:
    """What the server around an app contributes to it."""

    sockudo: bool
    auth_deadline: float
    sizes: dict[str, float] = field(default_factory=dict)  # Size limits, where the app sets none.
    cache_ttl: float | None = None
    batch_webhooks: bool = False


def credentials(options: Options, prefix: str = "") -> dict[str, Any]:
    values = {}
    for name in ("id", "key", "secret"):
        spellings = (prefix + name.upper(),) if prefix else (name, f"app_{name}")
        values[name] = value = options.text(*spellings)
        if value is None:
            raise Unreadable(f"{spellings[0]} is missing")
    return values


def looks_like_apps(value: Any) -> bool:
    records = value if isinstance(value, list) else []
    return any(isinstance(each, dict) and {"secret", "appsecret"} & set(map(plain, each)) for each in records)


def listed(options: Options, findings: Findings) -> list[Any]:
    """The apps of a settings file, even if they are not quite where the server looks."""
    if options.peek(LIST) is not None and (records := options.items(LIST)):
        return records
    for name in options.names():
        if looks_like_apps(options.peek(name)):
            reason = "imported, though the old server did not read apps here; check that clients use them"
            findings.urge(None, name, reason)
            return options.items(name)
    return []


def frame_limit(count: float, seconds: float) -> dict[str, Any]:
    if count < 1 or seconds <= 0:
        raise Unreadable(f"expected a positive rate, got {count:g} messages in {seconds:g} s")
    unit, length = {1: ("s", 1), 60: ("min", 60)}.get(int(seconds), ("h", 3600))
    return {
        "frame_rate": f"{max(1, round(count * length / seconds))}/{unit}",
        "frame_burst": max(int(count), _BURST),
    }


def translate(record: Any, context: Context, findings: Findings) -> None:
    if not isinstance(record, dict):
        raise Unreadable("expected each app to be an object with an id, a key and a secret")
    name = str(Options(record).take("id", "app_id") or "?")
    try:
        app = _Translation(record, context)
    except Unreadable as error:
        findings.unreadable.append((name, str(error)))
    else:
        findings.apps.append(app.values)
        findings.notes += app.notes


def _flatten(record: Mapping[str, Any]) -> dict[str, Any]:
    """Sockudo's `policy`, where there is one, replaces the flat fields."""
    policy = from_json(record.get("policy") or None, "policy")
    if not isinstance(policy, dict):
        return dict(record)
    flat = {name: record.get(name) for name in ("id", "key", "secret", "enabled", "name")}
    for name, value in policy.items():
        flat |= (
            value if name in ("limits", "features", "channels") and isinstance(value, dict) else {name: value}
        )
    return flat


class _Translation:
    def __init__(self, record: Mapping[str, Any], context: Context) -> None:
        self._options = options = Options(_flatten(record))
        self._context = context
        self.notes: list[Note] = []
        self.values = credentials(options)
        self._features()
        self._sizes()
        self._rates()
        hooks = enumerate(options.items("webhooks"))
        self.values["webhooks"] = [hook for n, old in hooks if (hook := self._webhook(f"webhooks[{n}]", old))]
        if any("subscription_count" in hook["events"] for hook in self.values["webhooks"]):
            self.values["subscription_count"] = True
        options.take("created_at", "updated_at", "policy")
        for name in options.unread():
            if name.startswith(("history", "connection_recovery")):
                self._note([name], "give channels history with the app's `channels` setting")
            elif name == "channel_namespaces":
                self._urge(
                    [name], "keepwire has no namespaces: only private- and presence- restrict a channel"
                )
            else:
                self._note([name], NO_EQUIVALENT)

    def _features(self) -> None:
        options, context, values = self._options, self._context, self.values
        values["enabled"] = options.flag("enabled", default=not context.sockudo)
        values["client_events"] = options.flag("enable_client_messages")
        values["auth_deadline"] = (
            context.auth_deadline if options.flag("enable_user_authentication") else None
        )
        if context.sockudo:
            values["watchlists"] = options.flag("enable_watchlist_events")
        if context.cache_ttl:
            values["cache_ttl"] = context.cache_ttl
        if name := options.text("name"):
            values["name"] = name
        origins = options.take("allowed_origins")
        if isinstance(origins, str) and not re.match(r"\s*(\[|null$)", origins):
            origins = [origin.strip() for origin in origins.split(",") if origin.strip()]
        else:
            origins = options.items("allowed_origins")
        values["allowed_origins"] = [] if {"*", "any"} & {str(each).lower() for each in origins} else origins

    def _sizes(self) -> None:
        connections = self._options.number("max_connections") or 0
        self.values["max_connections"] = int(connections) if connections > 0 else None
        for ours, unit, theirs in _SIZES:
            size = self._size(theirs)
            if size is not None and size * unit >= 1:
                self.values[ours] = int(size * unit)
            elif size is not None:
                self._note([theirs], f"{ours} must be positive, so its default applies")
            elif self._context.sockudo:
                self._note([theirs], "not set, which was unlimited; keepwire's default applies")
        if self.values.get("max_batch", 0) > _MOST_IN_BATCH:
            self.values["max_batch"] = _MOST_IN_BATCH
            self._urge(
                ["max_event_batch_size"], f"lowered to {_MOST_IN_BATCH}, the most that keepwire allows"
            )
        for theirs, fixed in _FIXED.items():
            if (size := self._size(theirs)) is not None and size != fixed:
                (self._urge if size > fixed else self._note)([theirs], f"this limit is always {fixed}")

    def _size(self, name: str) -> float | None:
        size = self._options.number(name)
        return self._context.sizes.get(name) if size is None else size

    def _rates(self) -> None:
        for ours, theirs in _RATES.items():
            rate = self._options.number(*theirs)
            self.values[ours] = f"{int(rate)}/s" if rate and rate >= 1 else None
            if rate == 0 and not self._context.sockudo:
                self._urge(theirs, "a rate of 0 refused everything, which keepwire has no setting for")
            elif ours == "frame_rate" and rate and rate >= 1:
                self.values |= frame_limit(int(rate), 1)
        limit = Options(self._options.take_under("message_rate_limit."))
        if limit.flag("enabled"):
            self.values |= frame_limit(
                limit.number("max_attempts") or 60, limit.number("decay_seconds") or 60
            )
        if self.values["client_events"] and not self.values["frame_rate"]:
            self._urge(_RATES["frame_rate"], WAS_UNLIMITED)

    def _webhook(self, name: str, record: Any) -> dict[str, Any] | None:
        if not isinstance(record, dict):
            raise Unreadable(f"{name}: expected an object with a url")
        options = Options(record)
        kinds = [str(kind).replace("cache_missed", "cache_miss") for kind in options.items("event_types")]
        events = [kind for kind in kinds if kind in get_args(WebhookKind)]
        for kind in kinds:
            if kind not in events:
                self._urge([f"{name}: {kind}"], "keepwire has no such event")
        if not (url := options.text("url")) or not events:
            reason = "it has no events" if url else "only URLs can be called, not Lambda functions"
            self._urge([name], f"left out: {reason}")
            return None
        prefix = options.text("filter.channel_name_starts_with", "filter.channel_prefix") or ""
        suffix = options.text("filter.channel_name_ends_with", "filter.channel_suffix") or ""
        headers = {header: options.text(f"headers.{header}") for header in options.take_under("headers.")}
        for rest in options.unread():
            wider = "only a prefix and a suffix are carried over, so the webhook hears of more channels"
            if rest.startswith("filter."):
                self._urge([f"{name}.{rest}"], wider)
            else:
                self._note([f"{name}.{rest}"], NO_EQUIVALENT)
        batch = self._context.batch_webhooks
        return {
            "url": url,
            "events": events,
            "channels": [f"{prefix}*{suffix}"],
            "headers": headers,
            "batch": batch,
        }

    def _note(self, names: Sequence[str], reason: str) -> None:
        self.notes.append(Note(self.values["id"], self._options.spelling(*names), reason))

    def _urge(self, names: Sequence[str], reason: str) -> None:
        self.notes.append(Note(self.values["id"], self._options.spelling(*names), reason, action=True))
