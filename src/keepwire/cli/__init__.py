"""The `keepwire` command."""

import os
import signal

if os.getpid() == 1:  # The kernel drops a signal for which it has no handler, and the imports take a while.
    signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))

import atexit
import gc
from typing import Annotated

import typer

from keepwire import __version__
from keepwire.cli import (
    accounts,
    apps,
    backup,
    bench,
    control,
    doctor,
    drill,
    importing,
    login,
    plans,
    serve,
    talk,
    trace,
)

app = typer.Typer(
    help="A Pusher-compatible realtime server that keeps its connections.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(serve.serve)
app.command()(serve.check)
app.command()(control.upgrade)
app.command()(control.status)
app.command()(control.stop)
app.command()(control.hold)
app.command()(talk.publish)
app.command()(talk.listen)
app.command()(trace.trace)
app.command()(bench.bench)
app.command()(drill.drill)
app.command()(doctor.doctor)
app.add_typer(apps.apps, name="apps")
app.add_typer(accounts.accounts, name="accounts")
app.add_typer(plans.plans, name="plans")
app.command("import")(importing.import_setup)
app.command("backup")(backup.backup)
app.command("login")(login.login)


@app.callback(invoke_without_command=True)
def _options(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    if version:
        print(f"keepwire {__version__}")
        raise typer.Exit


def main() -> None:
    # Imports make no garbage, and looking for some as they run, and at the exit, is a fifth of a command.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    app()
