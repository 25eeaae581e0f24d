"""Every endpoint that has deliveries, by owner, and the bytes that they hold."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import islice
from operator import attrgetter

from keepwire.limits.budget import Budget
from keepwire.webhooks.endpoint import Endpoint

_LOOKS_A_TICK = 1000
_LOOKS_A_TURN = 20  # As many as one app may have.


class Queues:
    def __init__(self, owner_of: Callable[[str], str], budget: Budget[str]) -> None:
        self._owner_of = owner_of
        self._by_app: dict[str, dict[str, Endpoint]] = {}  # And by hook.
        self._by_owner: OrderedDict[str, OrderedDict[Endpoint, None]] = OrderedDict()  # Last looked at, last.
        self.budget = budget

    def __iter__(self) -> Iterator[Endpoint]:
        return (endpoint for endpoints in self._by_app.values() for endpoint in endpoints.values())

    def of_app(self, app_id: str) -> list[Endpoint]:
        return list(self._by_app.get(app_id, {}).values())

    def open(self, app_id: str, hook: str) -> Endpoint:
        endpoints = self._by_app.setdefault(app_id, {})
        if hook not in endpoints:
            endpoint = endpoints[hook] = Endpoint(self._owner_of(app_id), app_id, hook)
            self._by_owner.setdefault(endpoint.owner, OrderedDict())[endpoint] = None
        return endpoints[hook]

    def close(self, endpoint: Endpoint) -> None:
        del self._by_app[endpoint.app][endpoint.hook], self._by_owner[endpoint.owner][endpoint]
        if not self._by_app[endpoint.app]:
            del self._by_app[endpoint.app]
        if not self._by_owner[endpoint.owner]:
            del self._by_owner[endpoint.owner]

    def grow(self, endpoint: Endpoint, size: int) -> None:
        endpoint.size += size
        self.budget.add(endpoint.owner, size)

    def largest(self) -> Endpoint | None:
        """Of the owner who holds most, the largest endpoint that has anything to drop."""
        endpoints = self._by_owner[self.budget.largest()]
        return max(
            (each for each in endpoints if each.waiting or each.batch), key=attrgetter("size"), default=None
        )

    def some(self) -> list[Endpoint]:
        """Those that a tick should look at: all of them, or else an equal number of each owner's."""
        found: list[Endpoint] = []
        share = max(_LOOKS_A_TURN, _LOOKS_A_TICK // (len(self._by_owner) or 1))
        for owner, endpoints in list(islice(self._by_owner.items(), _LOOKS_A_TICK)):
            if len(found) >= _LOOKS_A_TICK:
                break
            self._by_owner.move_to_end(owner)
            for endpoint in list(islice(endpoints, share)):
                endpoints.move_to_end(endpoint)
                found.append(endpoint)
        return found
