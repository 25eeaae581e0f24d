"""What a handler of the HTTP API is given."""

from typing import Any

from msgspec import Struct

from keepwire.hub.state import AppState
from keepwire.net.http import Request
from keepwire.protocol.signing import Pairs
from keepwire.pusher.gateway import Gateway

Json = dict[str, Any]


class Call(Struct, gc=False):
    """A request whose signature is good."""

    gateway: Gateway
    app: AppState
    request: Request
    route: str
    subject: str  # The channel or the user that the path names.
    item: str  # The member or the event of that channel.
    params: Pairs

    async def pause(self) -> None:
        """Call it between the parts of a long piece of work."""
        if self.gateway.hub.scheduler.step_is_over:
            await self.gateway.turns.next_round(self.app)

    def param(self, name: str) -> str:
        return next((value for given, value in self.params if given == name), "")
