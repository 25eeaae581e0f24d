"""`keepwire serve` and `keepwire check`."""

import errno
import json
import os
import re
import signal
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from keepwire import __version__
from keepwire.cli.common import ConfigOption, DataDirOption, fail, read_settings
from keepwire.cli.snippets import snippets

if TYPE_CHECKING:
    from keepwire.keeper.state import LaunchPlan
    from keepwire.settings.server import Settings
    from keepwire.settings.tenancy import App

_FIXED = {
    "host",
    "port",
    "listen",
    "console_host",
    "console_port",
    "data_dir",
    "workers",
    "redis",
    "database",
}
# A keeper of any release reads these from the plan, and knows no defaults.
_FOR_KEEPER = {"data_dir", "workers", "log_format", "hang_timeout", "start_timeout", "stop_grace"}
_INTAKE_MODULES = ("cramjam", "xxhash", "re2", "opentelemetry", "opentelemetry.proto")
_LOW_PORTS = """
A port under 1024 needs root or CAP_NET_BIND_SERVICE, which deploy/keepwire.service grants.
Or forward 443 and 80 to higher ports, and name those in tls_port and acme_port."""
_FIRST_APP = """
Made a first app, and kept it in {data_dir}. `keepwire apps show {app.id}` prints it again.

{snippets}

To see an event arrive, run each of these in another terminal:
  keepwire listen news{where}
  keepwire publish news hello '{{"text": "it works"}}'{where}
"""


def serve(
    config: ConfigOption = None,
    host: Annotated[str | None, typer.Option(help="The address to listen on. Default: 127.0.0.1")] = None,
    port: Annotated[
        str | None, typer.Option(metavar="PORT|off", help="For clients and the HTTP API. Default: 6001")
    ] = None,
    tls_port: Annotated[int | None, typer.Option(help="For wss and https. Default: 443")] = None,
    tls_cert: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="A certificate with its chain; repeatable.")
    ] = None,
    tls_key: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="Each one's key.")] = None,
    domain: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Get and renew a certificate for this name, accepting the authority's terms; repeatable.",
        ),
    ] = None,
    console_port: Annotated[
        int | None, typer.Option(help="For the console and metrics. Default: 6002")
    ] = None,
    data_dir: DataDirOption = None,
    workers: Annotated[
        int | None, typer.Option(help="Worker processes. More than one needs --redis.")
    ] = None,
    redis: Annotated[str | None, typer.Option(metavar="URL", help="Join a cluster through Redis.")] = None,
    database: Annotated[str | None, typer.Option(metavar="URL", help="Keep tenants in PostgreSQL.")] = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Log each connect, subscribe and event.")
    ] = False,
    ephemeral: Annotated[
        bool, typer.Option("--ephemeral", help="For an app's tests: free ports, nothing kept. Prints JSON.")
    ] = False,
    print_plan: Annotated[bool, typer.Option("--print-plan", hidden=True)] = False,
) -> None:
    """Run the server."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])  # It means "upgrade", once there is a keeper.
    from keepwire.keeper.startup import acquire_resources, address_of
    from keepwire.logs import log
    from keepwire.system.sockets import raise_descriptor_limit

    flags: dict[str, Any] = {"host": host, "port": port, "console_port": console_port, "data_dir": data_dir}
    flags |= {"workers": workers, "redis": redis, "database": database, "verbose": verbose or None}
    flags |= {"tls_port": tls_port, "tls_cert": tls_cert or None, "tls_key": tls_key or None}
    flags |= {"domain": domain or None}
    if ephemeral:
        _serve_ephemeral(config, flags)
        return
    settings = _checked(config, flags)
    plan = _plan(settings, config, flags)
    if print_plan:  # A running keeper asks what this release makes of the configuration.
        _prepare_store(settings)
        print(json.dumps(plan))
        return
    raise_descriptor_limit()
    log.configure("keeper", settings.log_format, background=False)
    try:
        state = acquire_resources(plan)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)
        is_low_port = error.errno == errno.EACCES and re.match(r"cannot listen on [^/]+:\d+: ", message)
        fail(message + _LOW_PORTS if is_low_port else message)
    state.store_is_due = _store_can_wait(settings, plan)
    first_app = None if state.store_is_due else _prepare_store(settings)
    addresses = {name: [address_of(fd) for fd in state.listeners[name]] for name in plan["listeners"]}
    listing = "; ".join(f"{name} on {', '.join(each)}" for name, each in addresses.items() if each)
    print(f"keepwire {__version__}: {listing}")
    if first_app:
        address = (addresses.get("tls") or addresses["public"])[0]
        print(_introduce(settings, first_app, address, data_dir is not None))
    if not (state.run_dir / "settings.json").exists():  # The folder has never been served.
        _print_first_link(settings, addresses["console"][0])
    sys.stdout.flush()
    state.exec_keeper()


def check(config: ConfigOption = None) -> None:
    """Check a configuration, with the KEEPWIRE_ variables, without starting anything."""
    settings = _checked(config, {})
    apps = f"{len(settings.apps)} app{'' if len(settings.apps) == 1 else 's'}"
    places = [] if settings.port is None else [f"{settings.host}:{settings.port}"]
    if tls := settings.tls_address:
        places.append(f"{tls[0]}:{tls[1]} with TLS")
    where = " and ".join(places or settings.listen)
    print(f"The configuration is valid: {apps}, on {where}, data in {settings.data_dir}")


def _serve_ephemeral(config: Path | None, flags: dict[str, Any]) -> None:
    import uvloop

    from keepwire.tools.ephemeral.main import run

    for name, value in flags.items():
        if value is not None and name not in ("host", "port", "verbose"):
            fail(
                f"--ephemeral is one plain worker that keeps nothing; leave out --{name.replace('_', '-')}", 2
            )
    settings = read_settings(config, **flags)
    port = 0 if flags["port"] is None else settings.port
    if port is None:
        fail("--ephemeral needs a port; leave out --port off", 2)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
    try:
        uvloop.run(run(settings, flags["host"] or "127.0.0.1", port))
    except OSError as error:
        fail(error.strerror or str(error))


def _checked(config: Path | None, flags: dict[str, Any]) -> "Settings":
    from importlib.util import find_spec

    settings = read_settings(config, **flags)
    if settings.redis:
        if not (find_spec("redis") and find_spec("hiredis")):
            fail('redis needs the extra of that name: pip install ".[redis]" in a checkout', 2)
        from keepwire.broker.redis.location import Location

        try:
            Location.parse(settings.redis).ssl_context()
        except (ValueError, OSError) as error:
            fail(f"redis: {error}", 2)
    if settings.certificates:
        from keepwire.net.tls.certificates import CertificateError
        from keepwire.net.tls.handshakes import load_certificates

        try:
            load_certificates(settings)
        except CertificateError as error:
            fail(str(error), 2)
    if settings.domain and settings.acme_ca:
        import ssl

        try:
            ssl.create_default_context(cafile=settings.acme_ca)
        except OSError as error:
            fail(f"acme_ca: {settings.acme_ca}: expected certificates in PEM ({error.strerror})", 2)
    if settings.intake and not all(map(find_spec, _INTAKE_MODULES)):
        fail('[intake] needs the extra of that name: pip install ".[intake]" in a checkout', 2)
    return settings


def _plan(settings: "Settings", config: Path | None, flags: dict[str, Any]) -> "LaunchPlan":
    from keepwire.settings.addresses import parse_listener
    from keepwire.system.launch import launch_command, working_directory

    here = working_directory()
    if flags["data_dir"] or os.environ.get("KEEPWIRE_DATA_DIR"):
        flags = flags | {"data_dir": settings.data_dir}
    if config := config or (Path(name) if (name := os.environ.get("KEEPWIRE_CONFIG")) else None):
        flags = flags | {"config": here / config}
    options = [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, given in flags.items()
        for value in (given if isinstance(given, list) else [given])
        if value is not None
    ]
    values, python = settings.model_dump(mode="json"), Path(sys.executable)
    plain = [] if settings.port is None else [(settings.host, settings.port)]
    plan: LaunchPlan = {
        "version": __version__,
        # This very release, even after a `current` symlink moves. Only the folder is
        # resolved, because the interpreter is a symlink out of the virtual environment.
        "python": str(python.parent.resolve() / python.name),
        "launch": [*launch_command(), "serve", *options],
        "directory": str(here),
        "programs": ["console"],
        "listeners": {
            "public": [*plain, *map(parse_listener, settings.listen)],
            "console": [(settings.console_host, settings.console_port)],
        },
        "fixed": {name: values[name] for name in sorted(_FIXED)},
        # Without defaults, so that an earlier release meets no setting that is new to it, unless one is used.
        "settings": settings.model_dump(mode="json", exclude_defaults=True)
        | {name: values[name] for name in sorted(_FOR_KEEPER)},
    }
    plan["fixed"]["tls_port"] = plan["fixed"]["tls_host"] = None
    if tls := settings.tls_address:
        plan["listeners"]["tls"] = [tls]
        plan["fixed"]["tls_host"], plan["fixed"]["tls_port"] = tls
    plan["fixed"]["acme_port"] = settings.acme_port if settings.domain else None
    plan["fixed"]["having a domain"] = bool(settings.domain)
    if tls and settings.domain:
        plan["programs"].append("acme")
        plan["listeners"]["acme"] = [(tls[0], settings.acme_port)]
    plan["fixed"]["intake"] = settings.intake is not None
    if intake := settings.intake:
        plan["programs"].append("intake")
        plan["listeners"]["intake"] = [(intake.host, intake.port)]
        plan["fixed"] |= {"intake.host": intake.host, "intake.port": intake.port}
    return plan


def _store_can_wait(settings: "Settings", plan: "LaunchPlan") -> bool:
    """Held connections come first. Workers need only the roster, which the last server has left."""
    from keepwire.holder.client import Holder
    from keepwire.keeper.holding import held_workers, store_of
    from keepwire.system.errors import UpgradeError

    try:
        stores = {each["label"]["store"] for each in held_workers(Holder(settings.data_dir))}
    except UpgradeError:
        return False
    return stores == {store_of(plan)} and (settings.data_dir / "run" / "roster.json").exists()


def _prepare_store(settings: "Settings") -> "App | None":
    from keepwire.logs import log
    from keepwire.tenants.errors import StoreError
    from keepwire.tenants.startup import prepare

    log.configure("keeper", settings.log_format, background=False)
    try:
        return prepare(settings)
    except StoreError as error:
        fail(str(error))


def _print_first_link(settings: "Settings", address: str) -> None:
    """On standard output: it is a secret, and logs are shipped elsewhere."""
    from keepwire.tenants.errors import StoreError
    from keepwire.tenants.registry import Registry
    from keepwire.tools.console.credentials import Credentials, console_link

    with suppress(StoreError), closing(Registry(settings)) as registry:
        if secret := Credentials(registry).first_link():
            url = console_link(settings, address, secret)
            print(f"\nOpen the console (works once; `keepwire login` prints another):\n  {url}\n")


def _introduce(settings: "Settings", app: "App", address: str, name_folder: bool) -> str:
    from shlex import quote

    where = f" --data-dir {quote(str(settings.data_dir))}" if name_folder else ""
    return _FIRST_APP.format(
        app=app, data_dir=settings.data_dir, snippets=snippets(settings, app, address), where=where
    )
