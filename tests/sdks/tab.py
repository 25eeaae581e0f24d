"""Drives the clients in page.html."""

from tests.support.server import APP
from tests.support.waiting import wait_until

SUBSCRIBED = "pusher:subscription_succeeded"
FALLBACKS = ["xhr_streaming", "xhr_polling"]
LINKS = ["ws", *FALLBACKS]


class Tab:
    def __init__(self, page, backend):
        self.page = page
        page.goto(backend.url)

    def connect(self, name, port, link=None, **options):
        """`options` go to pusher-js, except `echo` and `watchlist`. A `link` is its only transport."""
        if link:
            options["enabledTransports"] = [link]
        self.page.evaluate(
            "options => start(options)", {"name": name, "key": APP.key, "port": port} | options
        )
        client = BrowserClient(self.page, name)
        client.wait_for_state("connected")
        return client


class BrowserClient:
    def __init__(self, page, name):
        self.page, self.name = page, name

    def run(self, expression):
        """Evaluates JavaScript that may use `pusher`, `echo`, `note(topic, value)`, `seen` and `join`."""
        function = f"name => {{ const {{pusher, echo, note, seen, join}} = clients[name]; {expression} }}"
        return self.page.evaluate(function, self.name)

    @property
    def socket_id(self):
        return self.run("return pusher.connection.socket_id")

    @property
    def link(self):
        return self.run("return pusher.connection.connection.transport.name")

    def seen(self, topic):
        """The values noted so far. The topic of a joined channel's event is "CHANNEL EVENT"."""
        return self.run(f"return seen[{topic!r}] ?? []")

    def wait(self, topic, count=1):
        """The values of a topic, once there are at least `count`."""
        wait_until(lambda: self.run(f"return seen[{topic!r}]?.length >= {count}"))
        return self.seen(topic)

    def through(self, topic, last):
        """The values of a topic, once `last` is among them."""
        wait_until(lambda: last in self.seen(topic))
        return self.seen(topic)

    def wait_for_state(self, state):
        wait_until(lambda: self.run("return pusher.connection.state") == state)

    def join(self, channel):
        """Returns what pusher-js gave to the app on success."""
        earlier = len(self.seen(f"{channel} {SUBSCRIBED}"))
        self.run(f"join({channel!r})")
        return self.wait(f"{channel} {SUBSCRIBED}", earlier + 1)[-1]

    def sign_in(self):
        self.run("pusher.user.bind_global((event, data) => note(`user ${event}`, data)); pusher.signin()")
        wait_until(lambda: self.run("return pusher.user.serverToUserChannel?.subscribed"))


def go_offline(proxy):
    proxy.stall()
    proxy.cut()


def assert_got(client, channels, numbers):
    numbers = list(numbers)
    for channel in channels:
        assert client.through(f"{channel} n", numbers[-1]) == numbers, channel
