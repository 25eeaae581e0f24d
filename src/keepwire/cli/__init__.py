"""The `keepwire` command."""

from typing import Annotated

import typer

from keepwire import __version__

app = typer.Typer(
    help="A Pusher-compatible realtime server that keeps its connections.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.callback(invoke_without_command=True)
def _options(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    if version:
        print(f"keepwire {__version__}")
        raise typer.Exit


def main() -> None:
    app()
