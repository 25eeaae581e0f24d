"""Deletes what a deleted app has stored, as far as each back end allows."""

import asyncio

import aiohttp

from keepwire.tools.intake.backends import Backends
from keepwire.tools.intake.routes import Signal

TIMEOUT = 60.0
_SIGNALS: tuple[Signal, ...] = ("metrics", "logs", "traces")


async def purge(backends: Backends, identity: str) -> list[dict[str, str]]:
    """For each back end: "deleted", "started" where it deletes in the background, or "kept" and why."""
    signals = [signal for signal in _SIGNALS if signal in backends.bases]
    outcomes = await asyncio.gather(*(_purge(backends, identity, signal) for signal in signals))
    return [
        {"identity": identity, "signal": signal, "outcome": outcome, "reason": reason}
        for signal, (outcome, reason) in zip(signals, outcomes, strict=True)
    ]


async def _purge(backends: Backends, identity: str, signal: Signal) -> tuple[str, str]:
    try:
        async with asyncio.timeout(TIMEOUT), await backends.purge(identity, signal) as answer:
            text = (await answer.content.read(1024)).decode(errors="replace")
    except (TimeoutError, aiohttp.ClientError) as error:
        return "kept", f"the back end did not answer ({type(error).__name__})"
    if answer.status in (200, 204) and (signal == "metrics" or "task_id" in text):
        return "deleted" if signal == "metrics" else "started", ""
    if "-delete.enable" in text:
        return "kept", "the back end deletes only if it is started with -delete.enable"
    return "kept", f"the back end answered {answer.status}: {' '.join(text.split())[:300]}"
