"""`keepwire bench`: a load test of any Pusher-compatible server."""

import os
import re
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from keepwire.cli.common import CaFileOption, fail

if TYPE_CHECKING:
    from keepwire.tools.bench.target import Target

_UNITS = {"ms": 0.001, "s": 1, "": 1, "m": 60, "h": 3600}


def bench(
    host: Annotated[str, Option(metavar="HOST[:PORT]", help="The server. The port defaults to 80, or 443.")],
    app_id: Annotated[str, Option(help="The app's id.")],
    app_key: Annotated[str, Option(help="The app's key.")],
    app_secret: Annotated[str, Option(envvar="PUSHER_APP_SECRET", help="The app's secret.")],
    tls: Annotated[bool, Option("--tls", help="Use wss and https.")] = False,
    ca_file: CaFileOption = None,
    steps: Annotated[str, Option(help="How many channels each step holds.")] = "10,50,100,500,1000,5000",
    step_dur: Annotated[str, Option(help="How long a step lasts, once connected.")] = "3m",
    conn_rate: Annotated[float, Option(min=0.1, help="New connections a second.")] = 100,
    pub_interval: Annotated[str, Option(help="The time between two events on a channel.")] = "60s",
    fanout: Annotated[int, Option(min=1, help="Subscribers on each channel.")] = 1,
    size: Annotated[int, Option(min=32, max=10_000_000, help="Bytes of data in an event.")] = 100,
    max_errors: Annotated[float, Option(min=0, max=100, help="The percentage that fails a step.")] = 5,
    timeout: Annotated[str, Option(help="How long a connect, a publish or a delivery may take.")] = "10s",
    report_every: Annotated[str, Option(help="The time between two lines.")] = "15s",
    processes: Annotated[int, Option(min=1, max=256, help="Load processes; they share the channels.")] = 1,
    source: Annotated[list[str] | None, Option(help="A local address to connect from; repeatable.")] = None,
    pid: Annotated[int | None, Option(min=1, help="Add this process's CPU and memory.")] = None,
    json_file: Annotated[Path | None, Option("--json", help="Keep the result as JSON.")] = None,
    html_file: Annotated[Path | None, Option("--html", help="Keep the result as a page.")] = None,
) -> None:
    """Raise the load on a Pusher-compatible server until it fails."""
    from dataclasses import replace

    import msgspec

    from keepwire.tools.bench import page
    from keepwire.tools.bench.display import Display
    from keepwire.tools.bench.steps import BenchOptions, run_steps
    from keepwire.tools.bench.usage import usage_of

    seconds, interval = parse_seconds("--step-dur", step_dur), parse_seconds("--pub-interval", pub_interval)
    options = BenchOptions(
        steps=_parse_steps(steps),
        step_seconds=seconds,
        connect_rate=conn_rate,
        publish_interval=min(interval, seconds),
        fanout=fanout,
        size=size,
        max_error_percent=max_errors,
        timeout=parse_seconds("--timeout", timeout),
        line_seconds=parse_seconds("--report-every", report_every),
        processes=processes,
        pid=pid,
    )
    if pid and not usage_of(pid):
        fail(f"--pid: there is no process {pid} on this machine", 2)
    for path in filter(None, (json_file, html_file)):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            fail(f"cannot write {path}: expected a file in a folder that exists and is writable", 2)
    target = replace(
        find_target(host, app_id, app_key, app_secret, tls, ca_file), sources=tuple(source or ())
    )
    _check_sources(target)

    signals = _interrupt_once()
    with Display() as display:
        if interval > seconds:
            display.say("--pub-interval is longer than a step, so each channel publishes once in each step.")
        report = run_steps(target, options, display)
    print(report.verdict)
    if json_file:
        json_file.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
    if html_file:
        html_file.write_text(page.render(report), encoding="utf-8")
    if any(step.likely_cause for step in report.steps):
        raise Exit(1)
    raise Exit(0 if report.passed else 130 if signals else 2)


def _interrupt_once() -> list[int]:
    """Makes the first signal stop the load, and ignores later ones so that the result files get written.

    Returns a list, to which each signal is appended as it arrives.
    """
    signals: list[int] = []

    def interrupt(number: int, _: object) -> None:
        signals.append(number)
        if len(signals) == 1:
            raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, interrupt)
    return signals


def _check_sources(target: "Target") -> None:
    import socket

    family = socket.AF_INET6 if ":" in (target.ip or "") else socket.AF_INET
    for address in target.sources:
        try:
            socket.inet_pton(family, address)
            with socket.socket(family) as probe:
                probe.bind((address, 0))
        except OSError:
            fail(f"--source: expected a local IP address of the server's family, got {address!r}", 2)


def find_target(host: str, app_id: str, key: str, secret: str, tls: bool, ca_file: Path | None) -> "Target":
    from dataclasses import replace

    from keepwire.tools.bench.target import Target

    try:
        target = Target.parse(host, app_id, key, secret, tls).resolved()
    except ValueError as error:
        fail(f"--host: {error}", 2)
    except OSError as error:
        fail(f"--host: cannot look up {host}: {error.strerror}", 2)
    if ca_file and not target.tls:
        fail("--ca-file needs --tls", 2)
    return replace(target, ca_file=ca_file)


def parse_seconds(flag: str, text: str) -> float:
    match = re.fullmatch(r"(\d*\.?\d+) ?(ms|s|m|h|)", text.strip())
    if not match or not float(match[1]):
        fail(f"{flag}: expected a time above zero, such as 500ms, 30s, 3m or 1h, got {text!r}", 2)
    return float(match[1]) * _UNITS[match[2]]


def _parse_steps(text: str) -> tuple[int, ...]:
    parts = text.replace(",", " ").split()
    steps = [int(part) for part in parts if part.isdecimal()]
    if not steps or len(steps) < len(parts) or steps[0] < 1 or steps != sorted(steps):
        fail(f"--steps: expected rising numbers above zero, such as 10,50,100, got {text!r}", 2)
    return tuple(steps)
