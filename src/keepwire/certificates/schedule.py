"""Starts `renewal` whenever it is due, in the one process that holds the lock."""

import asyncio
import fcntl
import sys
import time
from contextlib import suppress

from keepwire.certificates.state import OrderState, certificate_digest, options_of
from keepwire.logs import log
from keepwire.settings.server import Settings

_POLL = 1.0  # By the wall clock each time, so that a suspended machine or a corrected clock misses nothing.


async def keep_renewed(settings: Settings) -> None:
    """The lock is kept for life, so the new process of an upgrade that then fails has ordered nothing."""
    with (settings.data_dir / "run" / "acme.lock").open("ab") as lock:
        while not _take(lock.fileno()):
            await asyncio.sleep(_POLL)
        while True:
            if is_due(settings) and (problem := await _renew(settings, lock.fileno())):
                log.error("the process that orders certificates failed", cause="internal", problem=problem)
                state = OrderState.read(settings.data_dir)
                state.cause, state.problem = "internal", f"the process that orders it failed: {problem}"
                with suppress(OSError):
                    state.write(settings.data_dir)
                await asyncio.sleep(settings.acme_retry)
            await asyncio.sleep(_POLL)


def is_due(settings: Settings) -> bool:
    state = OrderState.read(settings.data_dir)
    wanted = options_of(settings), list(settings.domain), certificate_digest(settings.data_dir)
    if (state.options, state.domains, state.certificate) != wanted:
        return True
    return not state.checked_at - 60 <= time.time() < state.next_check


def _take(lock: int) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


async def _renew(settings: Settings, lock: int) -> str | None:
    """The process shares the lock, so that it is still the only one if we are killed."""
    command = sys.executable, "-P", "-m", "keepwire.certificates.renewal"
    try:
        process = await asyncio.create_subprocess_exec(
            *command, stdin=asyncio.subprocess.PIPE, pass_fds=[lock]
        )
    except OSError as error:
        return str(error)
    try:
        await process.communicate(settings.model_dump_json(exclude={"apps", "accounts", "plans"}).encode())
    finally:
        if process.returncode is None:  # We are stopping. An order that is nearly done may finish.
            try:
                await asyncio.wait_for(process.wait(), settings.stop_grace / 2)
            except TimeoutError:
                process.kill()
                await process.wait()
    return f"exit status {process.returncode}" if process.returncode else None
