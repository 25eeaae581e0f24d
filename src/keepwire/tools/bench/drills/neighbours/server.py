"""The keepwire that the drill starts when it is given no server: a quiet app, and a noisy account's apps."""

import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from keepwire.tools.bench.drills.base import Setup
from keepwire.tools.bench.drills.local_server import public_target, running_keepwire
from keepwire.tools.bench.drills.webhook_sink import WebhookSink

HISTORY_PREFIX = "history-"
WEBHOOK_PREFIX = "webhook-"
WEBHOOKS_AN_APP = 20  # The most that keepwire allows, so 1,000 endpoints take 50 apps.
PATTERNS_APP = "patterns"
COSTLY_NAME = "a" * 170
_COSTLY_PATTERN = "*a" * 6 + "*" + "a" * 60 + "b%d*"  # Fits COSTLY_NAME up to its last part.


def webhook_apps(load: int) -> list[str]:
    return [f"webhooks-{number}" for number in range(max(1, 50 * load // 100))]


@asynccontextmanager
async def start(given: Mapping[str, Any], tls: bool) -> AsyncIterator[Setup]:
    secret, history = secrets.token_hex(), [{"match": f"{HISTORY_PREFIX}*", "history": 100}]

    def noisy_app(name: str, **settings: Any) -> dict[str, Any]:
        return {"id": name, "key": name, "secret": secret, "account": "noisy", **settings}

    async with WebhookSink() as sink:
        occupied = {"events": ["channel_occupied"]}
        dead = [{"url": f"{sink.url}/dead/{number}", **occupied} for number in range(WEBHOOKS_AN_APP)]
        live = [{"url": f"{sink.url}/live", "channels": [f"{WEBHOOK_PREFIX}*"], **occupied}]
        quiet = {"id": "quiet", "key": "quiet", "secret": secrets.token_hex()}
        apps = [
            quiet | {"channels": history, "webhooks": live},
            noisy := noisy_app("noisy", channels=history),
            noisy_app(PATTERNS_APP, channels=[{"match": _COSTLY_PATTERN % number} for number in range(100)]),
            *(noisy_app(name, webhooks=dead) for name in webhook_apps(given["load"])),
        ]
        with TemporaryDirectory(prefix="keepwire-drill-") as name:
            folder = Path(name)
            async with running_keepwire(
                folder, {"apps": apps, "accounts": [{"name": "noisy"}]}, tls
            ) as status:
                yield Setup(
                    public_target(folder, status, quiet),
                    noisy=public_target(folder, status, noisy),
                    pid=status["pid"],
                    webhook_sink=sink,
                    **given,
                )
