"""`keepwire upgrade`, `status` and `stop`: the commands of the keeper's control socket."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from keepwire.cli.common import ConfigOption, DataDirOption, JsonOption, ask_keeper, fail
from keepwire.holder import DEFAULT_HOLD_TIME, MAX_HOLD_TIME, describe_holder

_UPGRADE_TIMEOUT = 3600  # The keeper has its own timeouts, and always answers.


def upgrade(config: ConfigOption = None, data_dir: DataDirOption = None, as_json: JsonOption = False) -> None:
    """Move the running server to the code now installed and the configuration now on disk."""
    if sys.platform != "linux":
        fail("an upgrade needs Linux; restart the server instead")
    folder = _folder(config, data_dir)
    report = ask_keeper(folder, "upgrade", _UPGRADE_TIMEOUT)
    ask_keeper(folder, "status")  # The old keeper has stopped listening, so this waits for the new one.
    if as_json:
        print(json.dumps(report))
    else:
        print(f"Upgraded from {report['from_version']} to {report['to_version']} ({report['python']}).")
        print(f"Connections moved: {report['connections']}, with a pause of {report['pause_ms']:.0f} ms.")


def status(config: ConfigOption = None, data_dir: DataDirOption = None, as_json: JsonOption = False) -> None:
    """Show the running server's processes. Exits 1 unless it is ready."""
    answer = ask_keeper(folder := _folder(config, data_dir), "status")
    if "acme" in answer["addresses"]:
        from keepwire.certificates.state import OrderState

        answer["acme"] = OrderState.read(folder).report()
    if as_json:
        print(json.dumps(answer))
    else:
        state = "ready" if answer["ready"] else "stopping" if answer["stopping"] else "not ready"
        print(
            f"keepwire {answer['version']}, pid {answer['pid']}: {state}, since {_when(answer['started_at'])}"
        )
        for name, addresses in answer["addresses"].items():
            if addresses:
                print(f"  {name:<9} on {', '.join(addresses)}")
        for child in answer["children"]:
            note = "" if child["ready"] else ", not ready"
            print(f"  {child['name']:<9} pid {child['pid']}, {child['restarts']} restarts{note}")
        print(f"Holder: {describe_holder(answer.get('holder'))}")
        if order := answer.get("acme"):
            print(f"Certificate: {_describe_order(order)}")
        if last := answer["last_upgrade"]:
            outcome = f"to {last['to_version']}" if last["ok"] else f"failed: {last['error']}"
            print(f"Last upgrade, {_when(last['time'])}: {outcome}")
    if not answer["ready"]:
        raise typer.Exit(1)


def stop(
    config: ConfigOption = None,
    data_dir: DataDirOption = None,
    hold: Annotated[
        bool, typer.Option("--hold", help="Leave the connections with the holder, for the next start.")
    ] = False,
) -> None:
    """Drain the running server, and wait until it has stopped."""
    from keepwire.keeper.startup import is_served

    folder = _folder(config, data_dir)
    if hold and "hold_time" not in ((holder := ask_keeper(folder, "status").get("holder")) or {}):
        fail(f"--hold needs `keepwire hold` on this data folder. The holder: {describe_holder(holder)}")
    deadline = time.monotonic() + ask_keeper(folder, "stop-and-hold" if hold else "stop")["stop_grace"] + 5
    while is_served(folder):
        if time.monotonic() > deadline:
            fail("the server has not stopped within its stop_grace")
        time.sleep(0.05)
    print(f"Stopped. {_confirm_held(folder)}" if hold else "Stopped.")


def hold(
    config: ConfigOption = None,
    data_dir: DataDirOption = None,
    hold_time: Annotated[
        float,
        typer.Option(
            min=1, max=MAX_HOLD_TIME, metavar="SECONDS", help="How long connections wait for the next start."
        ),
    ] = DEFAULT_HOLD_TIME,
) -> None:
    """Run beside the server, and hold its connections while it is stopped and started again."""
    if sys.platform != "linux":
        fail("the holder needs Linux")
    folder = _folder(config, data_dir).absolute()
    os.environ["MALLOC_ARENA_MAX"] = "1"  # Or each of its threads would keep what it had freed.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "16384"  # So that a state's memory leaves with it.
    os.execv(sys.executable, [sys.executable, "-P", "-m", "keepwire.holder", str(folder), str(hold_time)])


def _confirm_held(folder: Path) -> str:
    from keepwire.holder.client import Holder
    from keepwire.keeper.holding import held_workers
    from keepwire.system.errors import UpgradeError

    holder = Holder(folder)
    try:
        if not held_workers(holder):
            raise UpgradeError("see the server's log")
        return f"The holder keeps the connections for {holder.status()['hold_time']:g} s."
    except UpgradeError as error:
        fail(f"the server has stopped, but the holder does not have its connections: {error}")


def _folder(config: Path | None, data_dir: Path | None) -> Path:
    """Only that one setting is read, so that a mistake in another cannot keep us from the server."""
    from keepwire.settings.errors import SettingsError
    from keepwire.settings.sources import find_data_dir

    try:
        return data_dir or find_data_dir(config)
    except SettingsError as error:
        fail(str(error), 2)


def _describe_order(order: dict[str, Any]) -> str:
    if order["cause"]:
        return f"the order failed: {order['problem']}. Next attempt: {_when(order['next_check'])}"
    if order["attempts"] or order["renew_at"] is None:
        return "being ordered"
    return f"for {', '.join(order['domains'])}, to be renewed at {_when(order['renew_at'])}"


def _when(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))
