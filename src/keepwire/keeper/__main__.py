"""`python -m keepwire.keeper FD [--dry-run]`, as `keepwire serve` and every earlier keeper execute it."""

import asyncio
import os
import sys

from keepwire.keeper.estate import Estate
from keepwire.keeper.keeper import Keeper
from keepwire.logs import log


async def _keep(estate: Estate) -> int:
    for fd in estate.descriptors():
        os.set_inheritable(fd, False)
    return await Keeper(estate).run()


def main() -> None:
    estate = Estate.read(int(sys.argv[1]))
    log.configure("keeper", estate.plan["settings"]["log_format"])
    if "--dry-run" not in sys.argv:
        status = asyncio.run(_keep(estate))
        log.flush(0.1)
        os._exit(status)  # Python's own exit would wait for a log pipe that nobody reads.


if __name__ == "__main__":
    main()
