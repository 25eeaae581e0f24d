"""`keepwire drill`: looks for one way in which a server fails."""

from enum import StrEnum
from functools import partial
from typing import Annotated, Any

from typer import Argument, Exit, Option

from keepwire.cli.bench import find_target, parse_seconds
from keepwire.cli.common import fail


class Name(StrEnum):
    SOAK = "soak"


def drill(
    name: Annotated[Name, Argument(metavar="NAME", help=", ".join(Name))],
    host: Annotated[
        str | None, Option(metavar="HOST[:PORT]", help="The server. Default: it starts one of its own.")
    ] = None,
    tls: Annotated[bool, Option("--tls", help="Use wss and https.")] = False,
    app_id: Annotated[str, Option(help="The app's id.")] = "",
    app_key: Annotated[str, Option(help="The app's key.")] = "",
    app_secret: Annotated[str, Option(envvar="PUSHER_APP_SECRET", help="The app's secret.")] = "",
    duration: Annotated[str | None, Option(help="How long it runs. Each drill has a default.")] = None,
    load: Annotated[int | None, Option(min=1, help="How many connections, series or queries.")] = None,
    timeout: Annotated[str, Option(help="How long a connect, a request or a delivery may take.")] = "10s",
    pid: Annotated[int | None, Option(min=1, help="Watch this process's memory and restarts.")] = None,
    command: Annotated[str | None, Option(help="The shell command that upgrades the server.")] = None,
) -> None:
    """Look for one way in which a server fails. Exits 1 on a fault."""
    import uvloop

    from keepwire.bench.drills import running
    from keepwire.bench.drills.scene import CannotRun
    from keepwire.bench.drills.verdict import Verdict
    from keepwire.bench.usage import usage_of

    chosen, verdict = running.find(name), Verdict(partial(print, flush=True))
    given: dict[str, Any] = {"load": load, "pid": pid, "command": command}
    given["seconds"] = None if duration is None else parse_seconds("--duration", duration)
    given["timeout"] = parse_seconds("--timeout", timeout)
    if pid and not usage_of(pid):
        fail(f"--pid: there is no process {pid} on this machine", 2)
    if host is None and (app_id or app_key or tls or pid or command):
        fail("those flags describe a server of yours, so give its --host too", 2)
    if host is not None and not (app_id and app_key and app_secret):
        fail(f"{name} needs --app-id, --app-key and --app-secret", 2)
    target = None if host is None else find_target(host, app_id, app_key, app_secret, tls)
    given = {field: value for field, value in given.items() if value is not None}
    try:
        finished = uvloop.run(running.until_stopped(chosen, target, given, verdict))
    except CannotRun as error:
        fail(f"{name} cannot run: {error}", 2)
    outcome = "FAILED" if verdict.faults else "passed" if finished else "was stopped"
    print(f"{name} {outcome}: {len(verdict.faults)} of {verdict.checks} checks found a fault.")
    raise Exit(1 if verdict.faults else 0 if finished else 130)
