"""`keepwire drill`: looks for one way in which a server fails."""

import re
from dataclasses import replace
from enum import StrEnum
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from keepwire.cli.bench import find_target, parse_seconds
from keepwire.cli.common import CaFileOption, fail

if TYPE_CHECKING:
    from keepwire.limits.rate import Rate
    from keepwire.tools.bench.drills.base import Drill

_ONLY_WITH_A_HOST = ("pid", "stats_url", "token", "read_token", "refused_token")


class Name(StrEnum):
    LIMITER = "limiter"
    STATS = "stats"
    SLOW_CLIENTS = "slow-clients"
    RECONNECT = "reconnect"
    UPGRADE = "upgrade"
    CARDINALITY = "cardinality"
    REFUSALS = "refusals"
    ANGRY_CLIENT = "angry-client"
    HEAVY_READ = "heavy-read"
    SOAK = "soak"
    NEIGHBOURS = "neighbours"


def drill(
    name: Annotated[Name, Argument(metavar="NAME", help=", ".join(Name))],
    host: Annotated[
        str | None, Option(metavar="HOST[:PORT]", help="The server. Default: it starts one of its own.")
    ] = None,
    tls: Annotated[bool, Option("--tls", help="Use wss and https, with a server of its own too.")] = False,
    ca_file: CaFileOption = None,
    app_id: Annotated[str | None, Option(help="The app's id.")] = None,
    app_key: Annotated[str | None, Option(help="The app's key.")] = None,
    app_secret: Annotated[str | None, Option(envvar="PUSHER_APP_SECRET", help="The app's secret.")] = None,
    token: Annotated[str | None, Option(help="The intake's write token, or that of --stats-url.")] = None,
    read_token: Annotated[str | None, Option(help="The same tenant's read token.")] = None,
    refused_token: Annotated[str | None, Option(help="The write token of a tenant that is refused.")] = None,
    duration: Annotated[str | None, Option(help="How long it runs. Each drill has a default.")] = None,
    load: Annotated[
        int | None,
        Option(min=1, help="How many connections, series or requests. For neighbours, a percentage."),
    ] = None,
    timeout: Annotated[str, Option(help="How long a connect, a request or a delivery may take.")] = "10s",
    pid: Annotated[int | None, Option(min=1, help="Watch this process's memory and restarts.")] = None,
    command: Annotated[str | None, Option(help="The shell command that upgrades the server.")] = None,
    rate: Annotated[str | None, Option(help="The stated limit, such as 100/min.")] = None,
    stats_url: Annotated[str | None, Option(metavar="URL", help="A further statistics route.")] = None,
    noisy_app_id: Annotated[str | None, Option(help="For neighbours: the id of the app to overload.")] = None,
    noisy_app_key: Annotated[str | None, Option(help="That app's key.")] = None,
    noisy_app_secret: Annotated[
        str | None, Option(envvar="PUSHER_NOISY_APP_SECRET", help="That app's secret.")
    ] = None,
    only: Annotated[
        list[str] | None, Option(metavar="ROW", help="For neighbours: run this row; repeatable.")
    ] = None,
) -> None:
    """Look for one way in which a server fails. Exits 1 on a fault."""
    import uvloop

    from keepwire.tools.bench.drills import running
    from keepwire.tools.bench.drills.base import CannotRun
    from keepwire.tools.bench.drills.verdict import Verdict

    given: dict[str, Any] = {"load": load, "pid": pid, "command": command, "stats_url": stats_url}
    given |= {"token": token, "read_token": read_token, "refused_token": refused_token}
    given["seconds"] = None if duration is None else parse_seconds("--duration", duration)
    given["timeout"] = parse_seconds("--timeout", timeout)
    given["rate"] = None if rate is None else _parse_rate(rate)
    given = {field: value for field, value in given.items() if value is not None}
    chosen, verdict, target = running.find(name), Verdict(partial(print, flush=True)), None
    if name is not Name.NEIGHBOURS and (only or noisy_app_id or noisy_app_key):
        fail("--only and the --noisy-app flags are for the neighbours drill", 2)
    if only:
        given["only"] = _parse_rows(only)
    if host is None:
        if (
            app_id
            or app_key
            or noisy_app_id
            or noisy_app_key
            or ca_file
            or command
            or given.keys() & _ONLY_WITH_A_HOST
        ):
            fail("those flags describe a server of yours, so give its --host too", 2)
        if name is Name.UPGRADE and command == "":
            fail("upgrade needs a --command that is not empty", 2)
    else:
        _check(name, chosen, given, has_app=bool(app_id and app_key and app_secret))
        target = find_target(host, app_id or "", app_key or "", app_secret or "", tls, ca_file)
        if name is Name.NEIGHBOURS:
            if not (noisy_app_id and noisy_app_key and noisy_app_secret):
                fail("neighbours needs --noisy-app-id, --noisy-app-key and --noisy-app-secret", 2)
            if noisy_app_id == app_id or noisy_app_key == app_key:
                fail("neighbours needs two different apps", 2)
            given["noisy"] = replace(target, app_id=noisy_app_id, key=noisy_app_key, secret=noisy_app_secret)
    try:
        finished = uvloop.run(running.until_stopped(chosen, target, given, verdict, tls))
    except CannotRun as error:
        fail(f"{name} cannot run: {error}", 2)
    outcome = "FAILED" if verdict.faults else "passed" if finished else "was stopped"
    print(f"{name} {outcome}: {len(verdict.faults)} of {verdict.checks} checks found a fault.")
    raise Exit(1 if verdict.faults else 0 if finished else 130)


def _parse_rows(names: list[str]) -> tuple[str, ...]:
    from keepwire.tools.bench.drills.neighbours.rows import ROWS

    if unknown := [name for name in names if name not in ROWS]:
        fail(f"--only: expected one of {', '.join(ROWS)}, got {unknown[0]!r}", 2)
    return tuple(name for name in ROWS if name in names)


def _parse_rate(text: str) -> "Rate":
    from keepwire.limits.rate import Rate

    try:
        return Rate.parse(text)
    except ValueError as error:
        fail(f"--rate: {error}, got {text!r}", 2)


def _check(name: Name, chosen: "Drill", given: dict[str, Any], has_app: bool) -> None:
    from keepwire.tools.bench.usage import usage_of

    if missing := [_flag(field) for field in chosen.needs if not given.get(field)]:
        fail(f"{name} needs {' and '.join(missing)}", 2)
    if chosen.subject == "realtime" and not has_app and not (name is Name.LIMITER and "token" in given):
        fail(f"{name} needs --app-id, --app-key and --app-secret", 2)
    if "pid" in given and not usage_of(given["pid"]):
        fail(f"--pid: there is no process {given['pid']} on this machine", 2)
    if "stats_url" in given and not re.fullmatch(r"https?://[^\s/@]+(/\S*)?", given["stats_url"]):
        fail("--stats-url: expected a URL such as http://127.0.0.1:6002/stats, with no password in it", 2)
    for field in ("token", "read_token", "refused_token"):
        if field in given and not re.fullmatch(r"[!-~]+", given[field]):
            fail(f"{_flag(field)}: expected ASCII without spaces", 2)


def _flag(field: str) -> str:
    return f"--{field.replace('_', '-')}"
