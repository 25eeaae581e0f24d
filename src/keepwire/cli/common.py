"""What the commands share. Heavy imports stay inside functions, so that `--help` is quick."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

if TYPE_CHECKING:
    from keepwire.settings.server import Settings

ConfigOption = Annotated[Path | None, typer.Option("--config", "-c", help="A TOML configuration file.")]
DataDirOption = Annotated[
    Path | None, typer.Option("--data-dir", help="The data folder. Default: ~/.local/state/keepwire")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _check_ca_file(path: Path | None) -> Path | None:
    if path:
        import ssl

        try:
            ssl.create_default_context(cafile=path)
        except ssl.SSLError:
            fail(f"--ca-file: expected certificates in PEM in {path}", 2)
        except OSError as error:
            fail(f"--ca-file: cannot read {path}: {error.strerror}", 2)
    return path


CaFileOption = Annotated[
    Path | None,
    typer.Option(
        "--ca-file", callback=_check_ca_file, help="Trust these authorities (PEM) instead of the system's."
    ),
]


def fail(message: str, status: int = 1) -> NoReturn:
    print("\n".join(f"keepwire: {line}" for line in message.splitlines()), file=sys.stderr)
    raise typer.Exit(status)


def read_settings(config: Path | None, **flags: Any) -> "Settings":
    """Exactly what the flags, the variables and the file say."""
    from keepwire.settings.errors import SettingsError
    from keepwire.settings.sources import load

    try:
        return load(config, flags)
    except SettingsError as error:
        fail(str(error), 2)


def load_settings(config: Path | None, **flags: Any) -> "Settings":
    """The same, but without a file it starts from the settings that the data folder was last served with."""
    import os

    from keepwire.settings.sources import last_served

    settings = read_settings(config, **flags)
    if config or os.environ.get("KEEPWIRE_CONFIG"):
        return settings
    return last_served(settings)


def reachable(address: str) -> str:
    """Where to find, from this machine, a listener that is bound to all addresses."""
    return address.replace("0.0.0.0:", "127.0.0.1:").replace("[::]:", "[::1]:")


def listening_address(data_dir: Path, listener: str) -> str | None:
    """None unless a server is running there, with that listener."""
    from keepwire.system.control import ask

    try:
        status = ask(data_dir / "run" / "control.sock", {"command": "status"}, timeout=2)
        return str(status["addresses"][listener][0])
    except (OSError, LookupError):
        return None


def ask_keeper(data_dir: Path, command: str, timeout: float = 10) -> dict[str, Any]:
    from keepwire.system.control import ask

    try:
        answer = ask(data_dir / "run" / "control.sock", {"command": command}, timeout)
    except (FileNotFoundError, ConnectionRefusedError):
        fail(f"no server is running on the data folder {data_dir}; see --data-dir")
    except OSError as error:
        fail(f"cannot ask the server on {data_dir}: {error.strerror or error}")
    if "error" in answer:
        fail(f"{command} failed: {answer['error']}")
    return answer
