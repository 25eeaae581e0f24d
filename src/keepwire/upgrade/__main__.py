"""Control a server that uses keepwire.upgrade, or run one under the keeper."""

import argparse
import json
import sys

from keepwire.system.control import ask
from keepwire.system.errors import UpgradeError

from ._keeper import keep


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m keepwire.upgrade", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in (
        ("upgrade", "upgrade the server, and wait for the result"),
        ("stop", "tell the server to drain and exit"),
        ("status", "show the server's PID, version and state"),
    ):
        command = commands.add_parser(name, help=summary)
        command.add_argument("socket", help="the server's control socket")
        command.add_argument("--timeout", type=_seconds, default=120, help="seconds to wait (default: 120)")
        if name == "stop":
            command.add_argument(
                "--partial", action="store_true", help="do not tell systemd; leave the files"
            )
    keeper = commands.add_parser("keep", help="run a server, under one PID through all its upgrades")
    keeper.add_argument("program")
    keeper.add_argument("arguments", nargs=argparse.REMAINDER)
    return parser


def _seconds(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or not 0 < float(text) <= 86400:
        raise argparse.ArgumentTypeError(f"expected seconds, above 0 and up to a day, got {text!r}")
    return float(text)


def main() -> int | str:
    options = _parser().parse_args()
    try:
        if options.command == "keep":
            return keep([options.program, *options.arguments])
        request = {"command": options.command, "partial": getattr(options, "partial", False)}
        answer = ask(options.socket, request, options.timeout)
    except (FileNotFoundError, ConnectionRefusedError) as error:
        return f"error: no server is listening: {error}"
    except (OSError, UpgradeError) as error:
        return f"error: {error}"
    if "error" in answer:
        return f"error: {answer['error']}"
    print(json.dumps(answer))
    return 0


if __name__ == "__main__":
    sys.exit(main())
