"""pusher-js's HTTP fallbacks in Chromium, behind the nginx site of deploy/ and proxies that are worse."""

import re
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

from keepwire.cli.snippets import snippets
from keepwire.settings.server import Settings
from keepwire.settings.tenancy import App
from tests.sdks.backend import HISTORY, python_sdk
from tests.sdks.tab import FALLBACKS, SUBSCRIBED, assert_got
from tests.support.nginx import nginx
from tests.support.proxy import Proxy
from tests.support.redis import Redis
from tests.support.server import APP, Server
from tests.support.services import ROOT
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

NO_WEBSOCKETS = {"proxy_set_header Upgrade $http_upgrade;": ""}
BUFFERING = {"proxy_buffering off;": "proxy_ignore_headers X-Accel-Buffering;"}
TEXT = 'é☕𝄞\u2028"\\\n'  # Of one to four bytes, one or two UTF-16 units, and what JSON and SockJS escape.
each_fallback = pytest.mark.parametrize("link", FALLBACKS)


@pytest.fixture(scope="module")
def workers():
    app = APP.config(channels=HISTORY)
    with (
        Redis() as redis,
        Server({"apps": [app], "redis": redis.url, "workers": 2}, console=False) as server,
    ):
        yield server


def test_a_client_finds_its_way_past_a_proxy_that_refuses_cuts_and_stalls(tab, server, publish, channels):
    tab.page.add_script_tag(url=f"http://{server.address}/keepwire.js")
    with nginx(server.port, changes=NO_WEBSOCKETS) as port, Proxy(port) as proxy:
        ann = tab.connect("ann", proxy.port, forceTLS=True, enabledTransports=None)
        ann.run("Keepwire.recover(pusher, {onLoss: loss => note('losses', loss)})")
        for channel in channels:
            ann.join(channel)
        assert ann.link in FALLBACKS
        for cuts in (1, 2):
            proxy.stall()
            publish(channels, [cuts])
            proxy.cut()
            proxy.resume()
            assert_got(ann, channels, range(1, cuts + 1))
        publish(channels, [3])
        assert_got(ann, channels, [1, 2, 3])
        assert ann.seen("losses") == []


@pytest.mark.parametrize("source", ["banner", "manual"])
def test_pasted_settings_fall_back_to_this_server_and_try_no_other(tab, serve, source):
    prefix = "/realtime" if source == "banner" else ""
    server, urls = serve({"path_prefix": prefix}, console=False), []
    tab.page.on("request", lambda request: urls.append(request.url))
    tab.page.on("websocket", lambda socket: urls.append(socket.url))
    with nginx(server.port, tls=False, changes=NO_WEBSOCKETS) as port:
        text = snippets(Settings(path_prefix=prefix), App(**APP.config()), f"127.0.0.1:{port}")
        if source == "manual":
            text = (ROOT / "docs/clients.md").read_text().replace("6001", str(port))
        pasted = re.search(r"const pusher = .*?}\);", text, re.S)[0]
        tab.page.add_script_tag(content=f"const KEY = {APP.key!r}; {pasted}")
        tab.page.wait_for_function("pusher.subscribe('news').subscribed")
    assert {urlsplit(url)[:2] for url in urls} == {(each, f"127.0.0.1:{port}") for each in ("ws", "http")}


def test_behind_a_proxy_that_buffers_too_it_polls(tab, server, sdk, name):
    with nginx(server.port, changes=NO_WEBSOCKETS | BUFFERING) as port:
        ann = tab.connect("ann", port, forceTLS=True, enabledTransports=None, echo=True)
        ann.join(name)
        sdk.trigger(name, "n", "1")
        assert (ann.wait(f"{name} n"), ann.link) == ([1], "xhr_polling")


@each_fallback
def test_everything_works_with_two_workers_behind_nginx_and_through_an_upgrade(tab, workers, name, link):
    sdk, room = python_sdk(workers.port), f"presence-{name}"
    channels = [name, f"private-{name}", f"private-encrypted-{name}", room]
    cached = f"private-cache-{name}"
    sdk.trigger(cached, "n", "0")
    with nginx(workers.port) as port:
        ann, bob = (tab.connect(user, port, link, forceTLS=True) for user in (name, "bob"))
        for channel in [*channels, cached]:
            ann.join(channel)
        ann.sign_in()
        assert bob.join(room)["count"] == 2
        assert ann.wait(f"{room} pusher:member_added")[0]["id"] == "bob"
        for number in (1, 2):
            bob.run(f"pusher.channel('{room}').trigger('client-said', {{text: {TEXT!r}}})")
            sdk.send_to_user(name, "n", str(number))
            for channel in [*channels, cached]:
                sdk.trigger(channel, "n", str(number))
            if number == 1:
                workers.upgrade()
        assert_got(ann, [*channels, "user"], [1, 2])
        assert_got(ann, [cached], [0, 1, 2])
        assert ann.wait(f"{room} client-said", 2) == [{"text": TEXT}] * 2
        assert ann.seen("states") == bob.seen("states") == ["connected"]
        assert sum(workers.worker_stats(each)["counters"].get("passed_requests", 0) for each in (0, 1))
        sdk.terminate_user_connections(name)
        ann.wait_for_state("disconnected")
        assert bob.wait(f"{room} pusher:member_removed")[0]["id"] == name


@pytest.mark.parametrize(
    ("link", "proxied"), [("xhr_streaming", False), ("xhr_streaming", True), ("xhr_polling", True)]
)
def test_a_long_stream_of_any_text_arrives_whole_on_one_session(tab, server, call, name, link, proxied):
    """pusher-js renews a streaming request after 256 K characters, and drops what follows in the old one."""
    renewals, texts = [], [f"{n}: {TEXT * (n * 37 % 1500)}" for n in range(120)]
    tab.page.on("request", lambda request: "/xhr_streaming" in request.url and renewals.append(request))
    with ExitStack() as stack:
        port = stack.enter_context(nginx(server.port, tls=False)) if proxied else server.port
        ann = tab.connect("ann", port, link)
        ann.join(channel := f"kept-{name}")
        for at in range(0, len(texts), 10):
            batch = [{"channel": channel, "name": "n", "data": text} for text in texts[at : at + 10]]
            call("POST", "batch_events", {"batch": batch})
            ann.wait(f"{channel} n", max(1, at - 10))  # Or it would be closed as a slow client.
        assert ann.wait(f"{channel} n", len(texts)) == texts
        assert ann.seen("states") == ["connected"]
        assert len(renewals) >= (4 if link == "xhr_streaming" else 0)


@each_fallback
def test_an_idle_session_lives_on_heartbeats_and_ends_with_its_page(tab, serve, name, link):
    server = serve({"ping_interval": 0.2, "pong_timeout": 10}, console=False)
    requests = []
    ann = tab.connect("ann", server.port, link)
    tab.page.on("request", lambda request: requests.append(request))
    ann.join(name)
    wait_until(lambda: ann.seen("states") and len(requests) > 6)
    assert ann.seen("states") == ["connected"] and len(ann.seen(f"{name} {SUBSCRIBED}")) == 1
    tab.page.reload()
    wait_until(lambda: not python_sdk(server.port).channel_info(name)["occupied"])


@each_fallback
def test_an_unknown_key_stops_the_client_for_good(tab, server, link):
    options = {"name": "lost", "key": "unknown", "port": server.port, "enabledTransports": [link]}
    tab.page.evaluate("options => start(options)", options)
    tab.page.wait_for_function("clients.lost.pusher.connection.state == 'disconnected'")
    assert 4001 in tab.page.evaluate("clients.lost.seen.errors")
