"""How a console reaches the workers of other machines, and the figures that only Redis has."""

import asyncio
import secrets
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from typing import Any

from msgspec import DecodeError, json

from keepwire.broker.redis import messages, names
from keepwire.broker.redis.names import APP_SCRIPT, NODES
from keepwire.broker.redis.replies import Json, distinct_figures
from keepwire.broker.redis.wire import Dialer, Failed, Wire


class Inquirer:
    """Methods raise ConnectionError, and wait for as long as their caller lets them."""

    def __init__(self, url: str) -> None:
        self._dialer = Dialer(url, APP_SCRIPT)
        self._db = self._dialer.location.db
        self._reply_to = names.topic(self._db, NODES, f"console/{secrets.token_hex(8)}")
        self._wire: Wire | None = None
        self._dialling = asyncio.Lock()
        self._ids = count()
        self._waiting: dict[int, asyncio.Future[Json]] = {}

    async def nodes(self) -> list[str]:
        """Every worker whose lease is running, as MACHINE/worker-N."""
        ((seconds, _),) = await self._call(("TIME",))
        (living,) = await self._call(("ZRANGEBYSCORE", f"{NODES}leases", int(seconds) * 1000, "+inf"))
        return sorted(set(map(names.node_of, living)))

    async def ask(self, node: str, request: Json) -> Json:
        question = messages.Question(self._reply_to, next(self._ids), request)
        self._waiting[question.id] = asyncio.get_running_loop().create_future()
        try:
            topic = names.topic(self._db, NODES, node)
            if await self._call(("PUBLISH", topic, messages.encode(question))) == [0]:
                raise ConnectionError("it is not connected to Redis")
            return await self._waiting[question.id]
        finally:
            del self._waiting[question.id]

    async def distinct(self, apps: Sequence[str]) -> dict[str, Json]:
        """Each app's figures that are not sums over the workers."""
        run = "EVALSHA", APP_SCRIPT.sha, 1
        nobody = "", "", "", -1, 0  # A read needs no topic, era or name, and causes no webhook.
        answers = await self._call(*((*run, names.app_keys(app), *nobody, "distinct") for app in apps))
        return {app: distinct_figures(answer[0]) for app, answer in zip(apps, answers, strict=True)}

    async def _call(self, *commands: tuple[Any, ...]) -> list[Any]:
        wire = None
        try:
            wire = await self._connected()
            return await asyncio.gather(*(wire.ask(*command) for command in commands))
        except Failed as error:
            if wire:
                wire.drop(str(error))
            raise ConnectionError(str(error)) from None

    async def _connected(self) -> Wire:
        async with self._dialling:
            if not (self._wire and self._wire.open):
                self._wire = await self._dialer.dial()
                self._wire.on_message = self._on_answer
                await self._wire.ask("SUBSCRIBE", self._reply_to)
            return self._wire

    def _on_answer(self, _: bytes, data: bytes) -> None:
        with suppress(DecodeError, KeyError, asyncio.InvalidStateError):  # Its asker may have given up.
            question, answer = json.decode(data, type=tuple[int, Json])
            self._waiting[question].set_result(answer)
