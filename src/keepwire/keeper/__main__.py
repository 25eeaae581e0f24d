"""`python -m keepwire.keeper FD [--dry-run]`, as `keepwire serve` and every earlier keeper execute it."""

# ruff: noqa: E402
import sys

sys.modules["ssl"] = None  # type: ignore[assignment]  # asyncio would load OpenSSL, and does without.

import asyncio
import os

from keepwire.keeper.keeper import Keeper
from keepwire.keeper.state import KeeperState
from keepwire.logs import log


async def _keep(state: KeeperState) -> int:
    for fd in state.descriptors():
        os.set_inheritable(fd, False)
    return await Keeper(state).run()


def main() -> None:
    state = KeeperState.read(int(sys.argv[1]))
    log.configure("keeper", state.plan["settings"]["log_format"])
    # A keeper of 0.1.0 would let the upgrade through, though it has not bound them.
    if missing := sorted(state.plan["listeners"].keys() - state.listeners.keys()):
        sys.exit(f"an upgrade cannot add a port for {' and '.join(missing)}; restart the server for that")
    if "--dry-run" not in sys.argv:
        status = asyncio.run(_keep(state))
        log.flush(0.1)
        os._exit(status)  # Python's own exit would wait for a log pipe that nobody reads.


if __name__ == "__main__":
    main()
