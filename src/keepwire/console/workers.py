"""The console's only way to its siblings: questions over the Unix sockets in the data folder."""

import asyncio
from pathlib import Path
from typing import Any

import msgspec

from keepwire.upgrade._sockets import connect_unix

Json = dict[str, Any]

ANSWER_TIMEOUT = 2.0
_MAX_ANSWER_BYTES = 64 * 1024 * 1024
_MAX_QUESTIONS = 16  # A control socket refuses its 33rd client, and in an upgrade two consoles ask.


class Unanswered(Exception):
    """A worker that was needed gave no answer, or an error."""


class Workers:
    """Every answer is a JSON object. A failure has "error", and if the cause is silence, "unanswered"."""

    def __init__(self, run_dir: Path, count: int) -> None:
        self._paths = {f"worker-{index}": run_dir / f"worker-{index}.sock" for index in range(count)}
        self._keeper = run_dir / "control.sock"
        self._turns = {
            path: asyncio.Semaphore(_MAX_QUESTIONS) for path in (*self._paths.values(), self._keeper)
        }

    def names(self) -> list[str]:
        return list(self._paths)

    async def ask(self, name: str, request: Json, *, repeatable: bool = True) -> Json:
        return await self._ask(name, self._paths[name], request, repeatable)

    async def ask_one(self, request: Json, *, repeatable: bool = True) -> Json:
        """For what any worker does for the whole cluster: channels, members, a publish."""
        return await self.ask("worker-0", request, repeatable=repeatable)

    async def ask_all(self, request: Json) -> dict[str, Json]:
        names = self.names()
        answers = await asyncio.gather(*(self.ask(name, request) for name in names))
        return dict(zip(names, answers, strict=True))

    async def keeper_status(self) -> Json:
        return await self._ask("the keeper", self._keeper, {"command": "status"}, repeatable=True)

    async def _ask(self, name: str, path: Path, request: Json, repeatable: bool) -> Json:
        cause = f"no answer within {ANSWER_TIMEOUT:g} s"
        try:
            async with asyncio.timeout(ANSWER_TIMEOUT), self._turns[path]:
                while True:
                    try:
                        return await _exchange(path, request)
                    except (OSError, msgspec.DecodeError) as error:
                        cause = getattr(error, "strerror", None) or str(error)
                        if not repeatable:
                            break
                    await asyncio.sleep(0.1)  # In an upgrade, its successor is about to answer.
        except TimeoutError:
            pass
        return {"error": f"{name} does not answer: {cause}", "unanswered": True}


def answered(answer: Json) -> Json:
    if "error" in answer:
        raise Unanswered(answer["error"])
    return answer


async def _exchange(path: Path, request: Json) -> Json:
    sock = connect_unix(path, timeout=0)
    reader, writer = await asyncio.open_unix_connection(sock=sock, limit=_MAX_ANSWER_BYTES)
    try:
        writer.write(msgspec.json.encode(request) + b"\n")
        line = await reader.readline()
    finally:
        writer.close()
    if not line.endswith(b"\n"):
        raise ConnectionError("it closed the connection")
    return msgspec.json.decode(line, type=Json)
