"""Answers the questions that a console on another machine sends through Redis. inquirer.py asks them."""

import asyncio
from collections.abc import Awaitable, Callable

from msgspec import json

from keepwire.broker.redis.messages import Question
from keepwire.broker.redis.registration import Registration
from keepwire.broker.redis.replies import Json
from keepwire.broker.redis.wire import ignore

_MAX_QUESTIONS = 32


class Responder:
    def __init__(self, redis: Registration, answer: Callable[[Json], Awaitable[Json]]) -> None:
        self._redis = redis
        self._answer = answer
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def idle(self) -> bool:
        return not self._tasks

    def on_question(self, question: Question) -> None:
        if len(self._tasks) < _MAX_QUESTIONS:
            self._tasks.add(task := asyncio.create_task(self._respond(question)))
            task.add_done_callback(self._tasks.discard)

    async def _respond(self, question: Question) -> None:
        answer = json.encode([question.id, await self._answer(question.request)])
        self._redis.wire.call(ignore, "PUBLISH", question.reply_to, answer)
