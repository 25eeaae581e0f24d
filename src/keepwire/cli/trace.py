"""`keepwire trace`: where a message went."""

import json
from datetime import datetime
from typing import Annotated, Any

import typer

from keepwire.cli.common import ConfigOption, DataDirOption, ask_keeper, fail, load_settings
from keepwire.cli.talk import AppOption, find_app


def trace(
    channel: Annotated[str, typer.Option(help="Any part of a channel's name.")] = "",
    user: Annotated[str, typer.Option(help="A user's id.")] = "",
    socket: Annotated[str, typer.Option(help="A socket's id.")] = "",
    limit: Annotated[int, typer.Option(min=1, max=1500, help="Show at most this many, the latest.")] = 50,
    as_json: Annotated[bool, typer.Option("--json", help="Print what the console's API gives.")] = False,
    app: AppOption = None,
    config: ConfigOption = None,
    data_dir: DataDirOption = None,
) -> None:
    """Show an app's recent events, refusals and closes."""
    import asyncio

    from keepwire.tools.console.trace import search_trace
    from keepwire.tools.console.workers import ClusterWorkers, Unanswered, Workers

    settings = load_settings(config, data_dir=data_dir)
    ask_keeper(settings.data_dir, "status")  # Which says so if nothing is running.
    workers = (
        ClusterWorkers(settings) if settings.redis else Workers(settings.data_dir / "run", settings.workers)
    )
    try:
        found = asyncio.run(
            search_trace(workers, find_app(settings, app).identity, channel, user, socket, limit)
        )
    except Unanswered as error:
        fail(str(error))
    if as_json:
        print(json.dumps(found))
        return
    for entry in reversed(found["entries"]):
        # Clients chose much of this text, so it must not reach the terminal as commands.
        print("".join(each if each.isprintable() else ascii(each)[1:-1] for each in _line(entry)))
    print(f"{len(found['entries'])} of {found['total']} that match.")
    if skipped := ", ".join(f"{count:,} {ring}" for ring, count in found["skipped"].items() if count):
        print(f"This is a sample: {skipped} were left out under load.")
    for problem in found["unanswered"]:
        print(f"This is incomplete: {problem}.")


def _line(entry: dict[str, Any]) -> str:
    when = datetime.fromtimestamp(entry["time"]).astimezone().strftime("%b %d %H:%M:%S.%f")[:-3]
    parts = [when, f"{entry['kind']:<9}", entry["name"]]
    if channels := entry.get("channels"):
        parts.append(f"on {', '.join(channels)}")
    if (count := entry.get("recipients")) is not None:
        parts.append(f"to {count or 'NOBODY'}")
    if "nearest" in entry:
        parts.append(f"(did you mean {entry['nearest']}?)")
    parts += [
        f"{name}={entry[name]}" for name in ("socket_id", "user_id", "address", "times") if name in entry
    ]
    return "  ".join(parts + [entry[name] for name in ("detail", "data") if name in entry])
