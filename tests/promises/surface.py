"""The names that users' programs depend on.

Before a release, `python -m tests.promises.surface` adds the new ones to surface.txt. None ever leaves it.
"""

import inspect
import re
import textwrap
from collections import defaultdict
from enum import Enum
from pathlib import Path
from unittest.mock import Mock

import typer.main

from keepwire import cli, testing, upgrade
from keepwire.pusher import api
from keepwire.settings.intake import Intake
from keepwire.settings.server import Settings
from keepwire.settings.tenancy import Account, App, ChannelRule, Plan, Webhook
from keepwire.tools.console.app import create_app
from keepwire.tools.intake import routes

FILE = Path(__file__).with_name("surface.txt")
_FROM_PYTHON = {*dir(Exception), *dir(tuple), "name", "value"}


def released():
    entries = re.findall(r"^(\S.*?):(.*(?:\n .*)*)", FILE.read_text(), re.MULTILINE)
    return {(owner, name) for owner, names in entries for name in names.split()}


def present():
    groups = [*_commands("keepwire", typer.main.get_command(cli.app)), *_settings(), *_routes(), *_library()]
    return {(owner, name) for owner, names in groups for name in names}


def _commands(name, command):
    subcommands = getattr(command, "commands", {})
    yield name, [*subcommands, *(flag for each in command.params for flag in each.opts if flag[0] == "-")]
    for word, subcommand in subcommands.items():
        yield from _commands(f"{name} {word}", subcommand)


def _settings():
    for section in (Settings, Intake, App, ChannelRule, Webhook, Account, Plan):
        yield f"settings of {section.__name__}", section.model_fields


def _routes():
    for method, path in api._ROUTES:
        yield f"public {method} /apps/ID/", [path]
    for path, methods in create_app(Mock())._app.openapi()["paths"].items():
        for method in methods:
            yield f"console {method.upper()}", [path]
    yield "intake writes", routes.WRITES
    yield "intake reads", [read.target for _, read in routes._READ_PATTERNS]


def _library():
    yield "keepwire.testing", testing.__all__
    for kind in (testing.Server, testing.Client):
        yield f"testing.{kind.__name__}", [name for name in vars(kind) if not name.startswith("_")]
    yield "keepwire.upgrade", upgrade.__all__
    for name in upgrade.__all__:
        thing = getattr(upgrade, name)
        if inspect.isfunction(thing) or not issubclass(thing, Exception | Enum):
            yield f"{name}()", inspect.signature(thing).parameters
        for attribute, member in inspect.getmembers(thing):
            if not attribute.startswith("_") and attribute not in _FROM_PYTHON:
                yield name, [attribute]
                if inspect.isfunction(member):
                    yield f"{name}.{attribute}()", inspect.signature(member).parameters.keys() - {"self"}


if __name__ == "__main__":
    owners = defaultdict(list)
    for owner, name in sorted(released() | present()):
        owners[owner].append(name)
    lines = (f"{owner}: {' '.join(names)}" for owner, names in owners.items())
    wrapper = textwrap.TextWrapper(110, subsequent_indent="    ", break_on_hyphens=False)
    FILE.write_text("".join(f"{wrapper.fill(line)}\n" for line in lines))
