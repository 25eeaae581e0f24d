"""An app's signed-in users on this node, and those who watch for users to come and go."""

from keepwire.net.fanout import Audience
from keepwire.net.link import Link


class Users:
    def __init__(self) -> None:
        self.links: dict[str, set[Link]] = {}
        self.signed_in = 0  # Sockets.
        self.watchers: dict[str, Audience] = {}  # By the user whom they watch.
        self.watchlists: dict[Link, tuple[str, ...]] = {}
        # What a user's watchers were last told, so that they hear of each change exactly once.
        self.online: dict[str, bool] = {}

    def sign_in(self, user_id: str, link: Link) -> None:
        self.signed_in += 1
        self.links.setdefault(user_id, set()).add(link)

    def sign_out(self, user_id: str, link: Link) -> None:
        self.signed_in -= 1
        self.links[user_id].remove(link)
        if not self.links[user_id]:
            del self.links[user_id]

    def watch(self, user_ids: tuple[str, ...], link: Link) -> None:
        if user_ids:
            self.watchlists[link] = user_ids
        for user_id in user_ids:
            self.watchers.setdefault(user_id, Audience()).add(link)

    def unwatch(self, link: Link) -> int:
        """Returns how many it watched."""
        user_ids = self.watchlists.pop(link, ())
        for user_id in user_ids:
            self.watchers[user_id].remove(link)
            if not self.watchers[user_id].size:
                del self.watchers[user_id]
                self.online.pop(user_id, None)
        return len(user_ids)
