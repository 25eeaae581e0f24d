"""Waiting on conditions. Every timeout in the suite derives from PATIENCE."""

import asyncio
import inspect
import os
import time
from pathlib import Path

PATIENCE = float(os.environ.get("TEST_PATIENCE", 20))
_PAUSE = 0.02


async def eventually(check, timeout=PATIENCE):
    """Returns the first truthy result of `check()`, which may be async. A failed assertion means not yet."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            result = check()
            if inspect.isawaitable(result):
                result = await result
            assert result, f"{_describe(check)} still gave {result!r} after {timeout:g} s"
            return result
        except AssertionError:
            if time.monotonic() > deadline:
                raise
        await asyncio.sleep(_PAUSE)


def wait_until(check, timeout=PATIENCE):
    """`eventually` for code without an event loop."""
    deadline = time.monotonic() + timeout
    while not (result := check()):
        assert time.monotonic() < deadline, f"{_describe(check)} still gave {result!r} after {timeout:g} s"
        time.sleep(_PAUSE)
    return result


def _describe(check):
    code = getattr(check, "__code__", None)
    return f"the check at {Path(code.co_filename).name}:{code.co_firstlineno}" if code else repr(check)


async def outlast(seconds):
    """For a pause that must be longer than some timer."""
    until = time.monotonic() + seconds
    await eventually(lambda: time.monotonic() > until, seconds + PATIENCE)
