"""Lets a handler be written top to bottom although the broker answers by callback.

The handler is a coroutine, but no task runs it. It starts at once, and each answer resumes it from within
the callback. So nothing can come between an answer and its use, and a publish that needs no waiting is
answered in the turn that read it. Such a coroutine may await only `result_of` and others like itself.
"""

from collections.abc import Callable, Coroutine, Generator
from functools import partial
from types import coroutine
from typing import Any, TypeVar

from keepwire.hub.broker import Done
from keepwire.tenants.policy import Refusal

T = TypeVar("T")


class Refused(Exception):
    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal


@coroutine
def result_of(operation: Callable[[Done[T]], None]) -> Generator[Any, Any, T]:
    """Calls `operation` with a callback, and gives what that gets. Raises Refused if it is a `Refusal`."""
    result = yield operation
    if type(result) is Refusal:
        raise Refused(result)
    return result  # type: ignore[no-any-return]


def run(steps: Coroutine[Any, Any, T], done: Callable[[T], None], result: object = None) -> None:
    try:
        operation = steps.send(result)
    except StopIteration as end:
        operation, then = done, end.value
    else:
        then = partial(run, steps, done)
    operation(then)
