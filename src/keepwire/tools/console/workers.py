"""The console's only way to workers: the Unix sockets in the data folder, and Redis for other machines."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from keepwire.settings.addresses import machine_name
from keepwire.settings.server import Settings
from keepwire.system.control import MAX_REQUEST_BYTES, ask_async

Json = dict[str, Any]

ANSWER_TIMEOUT = 2.0
_APPS_A_PAGE = 250
_MAX_QUESTIONS = 16  # A control socket refuses its 33rd client, and in an upgrade two consoles ask.


class Unanswered(Exception):
    """A worker that was needed gave no answer, or an error."""


class Workers:
    """This machine's workers. A failed answer has "error", and also "unanswered" if none came."""

    def __init__(self, run_dir: Path, count: int, prefix: str = "") -> None:
        self._paths = {f"{prefix}worker-{index}": run_dir / f"worker-{index}.sock" for index in range(count)}
        self._keeper = run_dir / "control.sock"
        self._turns = {
            path: asyncio.Semaphore(_MAX_QUESTIONS) for path in (*self._paths.values(), self._keeper)
        }

    async def names(self) -> list[str]:
        return list(self._paths)

    async def ask(self, name: str, request: Json, *, repeatable: bool = True) -> Json:
        return await _ask_with_retries(name, partial(self._in_turn, self._paths[name], request), repeatable)

    async def ask_one(self, request: Json, *, repeatable: bool = True) -> Json:
        """For what any worker does for the whole cluster: channels, members, a publish."""
        return await self.ask(next(iter(self._paths)), request, repeatable=repeatable)

    async def ask_all(self, request: Json) -> dict[str, Json]:
        try:
            names, missing = await self.names(), {}
        except Unanswered as error:
            names, missing = list(self._paths), {"Redis": {"error": str(error), "unanswered": True}}
        answers = await asyncio.gather(*(self.ask(name, request) for name in names))
        return dict(zip(names, answers, strict=True)) | missing

    async def stats(self) -> dict[str, Json]:
        """Apps come by the page, so that neither a worker's pause nor the wait for it grows with them."""
        answers = await self.ask_all({"command": "stats", "limit": _APPS_A_PAGE})
        return dict(
            zip(
                answers,
                await asyncio.gather(*map(self._with_the_rest, answers, answers.values())),
                strict=True,
            )
        )

    async def _with_the_rest(self, name: str, stats: Json) -> Json:
        for page in _pages(stats.pop("more_apps", ())):
            answer = await self.ask(name, {"command": "stats", "apps": page, "only_apps": True})
            if "error" in answer:
                return answer
            stats["apps"] += answer["apps"]
        return stats

    async def distinct(self, apps: Sequence[str]) -> Json:
        """Under "apps", the figures of each for which a sum over the workers would be wrong."""
        return {"apps": {}}

    async def keeper_status(self) -> Json:
        return await _ask_with_retries(
            "the keeper", partial(self._in_turn, self._keeper, {"command": "status"})
        )

    async def _in_turn(self, path: Path, request: Json) -> Json:
        async with self._turns[path]:
            return await ask_async(path, request)


class ClusterWorkers(Workers):
    """Every machine's workers, named alike in all consoles, since a browser may reach any console."""

    def __init__(self, settings: Settings) -> None:
        from keepwire.broker.redis.inquirer import Inquirer  # Its libraries are an extra.

        super().__init__(settings.data_dir / "run", settings.workers, f"{machine_name(settings.data_dir)}/")
        self._inquirer = Inquirer(settings.redis or "")

    async def names(self) -> list[str]:
        nodes = answered(await self._ask_redis("nodes", self._inquirer.nodes))["nodes"]
        return sorted({*nodes, *self._paths})

    async def ask(self, name: str, request: Json, *, repeatable: bool = True) -> Json:
        if name in self._paths:
            return await super().ask(name, request, repeatable=repeatable)
        return await _ask_with_retries(name, partial(self._inquirer.ask, name, request), repeatable)

    async def distinct(self, apps: Sequence[str]) -> Json:
        return await self._ask_redis("apps", partial(self._inquirer.distinct, apps))

    @staticmethod
    async def _ask_redis(key: str, question: Callable[[], Awaitable[object]]) -> Json:
        async def attempt() -> Json:
            return {key: await question()}

        return await _ask_with_retries("Redis", attempt, repeatable=False)


def _pages(identities: Sequence[str]) -> Iterator[Sequence[str]]:
    """Each fits in a request."""
    longest = max((len(each.encode()) for each in identities), default=0)
    size = max(1, min(_APPS_A_PAGE, MAX_REQUEST_BYTES // (2 * longest + 10)))
    return (identities[start : start + size] for start in range(0, len(identities), size))


async def _ask_with_retries(
    name: str, attempt: Callable[[], Awaitable[Json]], repeatable: bool = True
) -> Json:
    cause = f"no answer within {ANSWER_TIMEOUT:g} s"
    try:
        async with asyncio.timeout(ANSWER_TIMEOUT):
            while True:
                try:
                    return await attempt()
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
