"""The options that every command on the tenant store takes, declared once."""

import inspect
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Concatenate, NamedTuple

from keepwire.cli import records
from keepwire.cli.common import ConfigOption, DataDirOption, JsonOption

if TYPE_CHECKING:
    from keepwire.settings.tenancy import Account, App, Plan
    from keepwire.tenants.registry import Registry


class Call(NamedTuple):
    """One run of a command: the open store, and how to print."""

    registry: "Registry"
    as_json: bool

    def show(self, entry: "App | Account | Plan", only: Iterable[str] | None = None) -> None:
        records.print_record(records.described(self.registry, entry), self.as_json, only)


def store_command(function: Callable[Concatenate[Call, ...], None]) -> Callable[..., None]:
    """Adds --config, --data-dir and --json, and passes the function a `Call` as its first argument."""

    def command(
        *,
        config: ConfigOption = None,
        data_dir: DataDirOption = None,
        as_json: JsonOption = False,
        **own: Any,
    ) -> None:
        with records.opened(config, data_dir) as registry:
            function(Call(registry, as_json), **own)

    _, *own_parameters = inspect.signature(function).parameters.values()
    *shared_parameters, _ = inspect.signature(command).parameters.values()
    parameters = [*own_parameters, *shared_parameters]
    # Typer makes a command out of these.
    command.__name__, command.__doc__ = function.__name__, function.__doc__
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return command
