"""An app's webhooks, as its settings are now."""

import hashlib
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import urlsplit

from keepwire.protocol.patterns import matches
from keepwire.settings.tenancy import App, Webhook
from keepwire.webhooks.records import Delivery


class Hook(NamedTuple):
    key: str  # A hash of the URL: it survives other edits, and reveals no credential.
    shown_url: str
    settings: Webhook
    place: int


def hooks_of(app: App) -> Iterator[Hook]:
    urls = [webhook.url for webhook in app.webhooks]
    for index, webhook in enumerate(app.webhooks):
        yield Hook(*_names(webhook.url, urls[:index].count(webhook.url)), webhook, index)


def hook_for(app: App, delivery: Delivery) -> Hook | None:
    """Its own. If that is gone, one that wants its events: first the one that has taken its place."""
    hooks = list(hooks_of(app))
    own = [hook for hook in hooks if hook.key == delivery.hook]
    others = (
        hook
        for hook in sorted(hooks, key=lambda hook: hook.place != delivery.place)
        if wants(hook.settings, delivery.events[0].name, delivery.events[0].channel)
    )
    return own[0] if own else next(others, None)


def wants(webhook: Webhook, kind: str, channel: str) -> bool:
    return kind in webhook.events and any(matches(pattern, channel) for pattern in webhook.channels)


@lru_cache(4096)
def _names(url: str, repeat: int) -> tuple[str, str]:
    parts = urlsplit(url)
    key = hashlib.sha256(f"{repeat} {url}".encode()).hexdigest()[:16]
    return key, f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
