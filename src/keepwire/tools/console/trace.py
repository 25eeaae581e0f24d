"""One search of an app's trace on every worker, for the API and for `keepwire trace`."""

from collections import Counter
from collections.abc import Collection

from keepwire.tools.console.workers import Json, Workers, answered

MOST_LISTED = 200
_MOST_SUGGESTED = 10
_MOST_KEPT = 1500  # By one worker.


async def search_trace(
    workers: Workers,
    identity: str,
    channel: str,
    user: str,
    socket: str,
    limit: int,
    kinds: Collection[str] = (),
) -> Json:
    """Raises Unanswered if no worker answers. docs/trace.md describes the result."""
    question = {"app": identity, "channel": channel, "user": user, "socket": socket}
    answers = await workers.ask_all({"command": "trace", "limit": _MOST_KEPT if kinds else limit, **question})
    found = [each for each in answers.values() if "error" not in each] or list(
        map(answered, answers.values())
    )
    entries = sorted((entry for each in found for entry in each["entries"]), key=lambda entry: -entry["time"])
    entries = [entry for entry in entries if not kinds or entry["kind"] in kinds]
    total = len(entries) if kinds else sum(each["total"] for each in found)
    del entries[limit:]
    unheard = [entry for entry in entries if entry.get("recipients") == 0]
    if names := list(dict.fromkeys(entry["channels"][0] for entry in unheard))[:_MOST_SUGGESTED]:
        nearest = await workers.ask_one({"command": "nearest", "app": identity, "channels": names})
        for entry in unheard:
            if name := nearest.get("nearest", {}).get(entry["channels"][0]):
                entry["nearest"] = name
    skipped, since = Counter[str](), dict[str, float]()
    for each in found:
        skipped.update(each["skipped"])
        since |= {ring: min(time, since.get(ring, time)) for ring, time in each["since"].items()}
    return {
        "entries": entries,
        "total": total,
        "skipped": dict(skipped),
        "since": since,
        "unanswered": [each["error"] for each in answers.values() if "error" in each],
    }
