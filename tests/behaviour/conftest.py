"""A site is one or more nodes that must behave as one server. Every test here runs on each layout."""

from itertools import cycle

import pytest

from tests.support.api import App
from tests.support.client import Client, RawSocket
from tests.support.http_clients import Xhr
from tests.support.in_process import InProcessNode
from tests.support.redis import Redis
from tests.support.server import Server
from tests.support.waiting import eventually

HISTORY = [
    {"match": "*rewound-*", "history": 100, "rewind": 2},
    {"match": "*named-*", "history": 100, "cache_by_name": True},
    {"match": "*short-*", "history": 5},
    {"match": "*brief-*", "history": 100, "history_age": "300ms"},
    {"match": "*kept-*", "history": 5000},
]
# Each app after the first group has state that lasts, such as a used allowance, and so serves one test.
SETTINGS = {
    "main": {"channels": HISTORY},
    "other": {"channels": HISTORY},
    "counting": {"subscription_count": True},
    "plain": {"client_events": False, "watchlists": False},
    "disabled": {"enabled": False},
    "origins": {"allowed_origins": ["*.example.com"]},
    "deadline": {"auth_deadline": "500ms"},
    "forgetful": {"cache_ttl": "300ms"},
    "small": {"max_channels_per_connection": 3, "max_presence_members": 2, "max_event_size": 100},
    "strict": {"frame_rate": "1/h", "frame_burst": 3},
    "per_user": {"user_rate": "4/h"},
    "rotated": {"previous_secret": "the-one-before"},
    #
    "measured": {"channels": HISTORY},
    "little_history": {"channels": HISTORY, "max_history_size": "100KB"},
    "publish_rate": {"publish_rate": "100/min"},
    "read_rate": {"read_rate": "3/h"},
    "connect_rate": {"connect_rate": "3/h"},
    "address_rate": {"address_rate": "3/h"},
    "forged": {"publish_rate": "2/h"},
    "full": {"max_connections": 2},
}
APPS = {label: App.numbered(number) for number, label in enumerate(SETTINGS, 1)}
CONFIG = {"apps": [APPS[label].config(**settings) for label, settings in SETTINGS.items()]}


@pytest.fixture(scope="module")
def one_node():
    with InProcessNode(CONFIG) as node:
        yield [node]


@pytest.fixture(scope="module")
def portable_node():
    with InProcessNode(CONFIG | {"poller": "selectors", "send_path": "python"}) as node:
        yield [node]


@pytest.fixture(scope="session")
def two_nodes():
    """Real processes, so that every behaviour is also seen through `keepwire serve`."""
    with (
        Redis() as redis,
        Server(CONFIG | {"redis": redis.url}, console=False) as one,
        Server(CONFIG | {"redis": redis.url}, console=False) as two,
    ):
        yield [one, two]


def _node_for(link):
    @pytest.fixture(scope="module", name=link)
    def node():
        apps = [app | {"compression": True} for app in CONFIG["apps"]]
        with InProcessNode({"apps": apps}) as node:
            yield [node]

    return node


LINKS = ("compressed", "xhr", "xhr_streaming")  # One node each, whose clients use that link.
_compressed, _xhr, _xhr_streaming = map(_node_for, LINKS)


@pytest.fixture(
    params=[
        "one_node",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("portable_node", "two_nodes", *LINKS)),
    ]
)
def layout(request):
    return request.param


@pytest.fixture
def nodes(request, layout):
    """The layouts are fixtures of their own, or pytest would stop one whenever a test wants the next."""
    return request.getfixturevalue(layout)


class Site:
    """Clients go to each node in turn, from the first. API calls go to the last."""

    apps = APPS

    def __init__(self, nodes, closing, layout):
        self._fallback = layout if layout.startswith("xhr") else None
        self.nodes = nodes
        self._turn = cycle(nodes)
        self._closing = closing

    def api(self, app="main"):
        return self.nodes[-1].api(APPS[app])

    async def connect(self, app="main", *, raw=False, **options):
        if self._fallback and not raw and not options:
            address = next(self._turn).address
            return self._closing(await Xhr.connect(address, APPS[app], self._fallback))
        kind = RawSocket if raw else Client
        return self._closing(await kind.connect(next(self._turn).address, APPS[app], **options))

    async def websocket(self, app="main"):
        """For a test of WebSockets themselves."""
        return await self.connect(app, headers={})

    async def open(self, app="main", **options):
        """A client that has read nothing yet."""
        return self._closing(await Client.open(next(self._turn).address, APPS.get(app, app), **options))

    async def open_socket(self, **options):
        return self._closing(await RawSocket.open(next(self._turn).address, **options))

    async def subscriber(self, channel, user_id=None, user_info=None, *, app="main", **options):
        client = await self.connect(app, **options)
        client.acknowledgement = await client.subscribe(channel, user_id, user_info)
        return client

    async def received(self, client, channel):
        """All that is on its way to a subscriber, found by publishing a marker behind it."""
        await self.nodes[-1].api(client.app).publish(channel, "marker")
        return await client.until("marker")

    async def wait_for_subscribers(self, channel, count, app="counting"):
        async def counted():
            answer = await self.api(app).get(f"channels/{channel}", info="subscription_count")
            assert answer["subscription_count"] == count
            return True

        await eventually(counted)

    async def wait_for_figures(self, app, group=None, **wanted):
        """Each node answers for the whole cluster, but hears of the others a tick late."""

        async def agree():
            for node in self.nodes:
                stats = await node.api(APPS[app]).get("stats")
                figures = stats[group] if group else stats
                assert {name: figures.get(name, 0) for name in wanted} == wanted
            return True

        await eventually(agree)


@pytest.fixture
def site(nodes, layout, closing, capsys, caplog):
    """Also fails a test during which a node met an exception or lost its worker."""
    offsets = {node: len(node.logs) for node in nodes if isinstance(node, Server)}
    yield Site(nodes, closing, layout)
    logs = [node.logs[offset:] for node, offset in offsets.items()]
    logs += [capsys.readouterr().err, *map(caplog.handler.format, caplog.get_records("call"))]
    assert "Traceback" not in "".join(logs), "".join(logs)


@pytest.fixture
def api(site):
    return site.api()
