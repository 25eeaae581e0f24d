"""Server-sent events with a real EventSource and curl, and compression in Chromium."""

import hmac
import re
import subprocess
import time
from functools import partial

import pytest

from tests.sdks.backend import python_sdk
from tests.sdks.tab import FALLBACKS, go_offline
from tests.support.holder import Holder, replace
from tests.support.nginx import nginx
from tests.support.proxy import Proxy
from tests.support.server import APP
from tests.support.services import ROOT, require
from tests.support.tls import certificate
from tests.support.waiting import PATIENCE, wait_until

pytestmark = pytest.mark.slow

LISTEN = """url => {
    const source = window.source = new EventSource(url);
    window.seen = {n: [], "pusher:subscription_succeeded": []};
    for (const name in seen)
        source.addEventListener(name, each => seen[name].push([each.data, each.lastEventId]));
}"""


def token_for(*channels):
    """By the function in the manual."""
    names = {"time": time, "hmac": hmac}
    exec(re.search(r"def sse_token.*?(?=```)", (ROOT / "docs/transports.md").read_text(), re.S)[0], names)
    return names["sse_token"](APP.secret, *channels)


def path_for(*channels):
    query = "".join(f"channel={channel}&" for channel in channels)
    return f"/app/{APP.key}/sse?{query}token={token_for(*channels)}"


def seen(page, name, count):
    wait_until(lambda: page.evaluate("name => seen[name].length", name) >= count)
    return page.evaluate("name => seen[name]", name)


@pytest.mark.parametrize("kinds", [["private-"], ["", "private-", "private-other-"]], ids=["one", "several"])
def test_an_event_source_behind_nginx_resumes_exactly(tab, server, publish, name, kinds):
    channels, texts = [f"{kind}kept-{name}" for kind in kinds], ["1", " two\n\nlines ☕𝄞\n", "", "id: 4"]
    with nginx(server.port) as port, Proxy(port) as proxy:
        tab.page.evaluate(LISTEN, f"https://127.0.0.1:{proxy.port}{path_for(*channels)}")
        seen(tab.page, "pusher:subscription_succeeded", len(channels))
        for count, text in enumerate(texts, 1):
            if count % 2:  # First before any event has come.
                proxy.stall()
            publish(channels, [text])
            if count % 2:
                proxy.cut()
                proxy.resume()
            events = seen(tab.page, "n", count * len(channels))
    if len(channels) == 1:
        assert [data for data, _ in events] == texts
    for channel in channels[len(channels) == 1 :]:
        assert [data for data, last_id in events if last_id.split(" ")[0] == channel] == texts


def test_an_event_source_is_told_what_it_cannot_recover_and_stops_at_a_bad_token(tab, proxy, name):
    url = f"http://127.0.0.1:{proxy.port}{path_for(f'private-{name}')}"
    tab.page.evaluate(LISTEN, url)
    seen(tab.page, "pusher:subscription_succeeded", 1)
    go_offline(proxy)
    proxy.resume()
    first, second = seen(tab.page, "pusher:subscription_succeeded", 2)
    assert "recovered" not in first[0] and '"recovered":false' in second[0]
    tab.page.evaluate(LISTEN, f"{url}0")
    tab.page.wait_for_function("source.readyState == EventSource.CLOSED")


def test_curl_rewinds_and_resumes(server, publish, name):
    def events_up_to(until, *arguments):
        command = [require("curl"), "-sN", "--noproxy", "*", "--max-time", str(PATIENCE), *arguments]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as curl:
            text = ""
            while not text.endswith(f"data: {until}\n") and (line := curl.stdout.readline()):
                text += line
            curl.kill()
        return re.findall(r"id: (.*)\nevent: n\ndata: (.*)", text)

    publish([channel := f"private-kept-{name}"], [1, 2, 3])
    url = f"http://{server.address}{path_for(channel)}"
    (position, two), (_, three) = events_up_to(3, f"{url}&rewind=2")
    publish([channel], [4])
    again = events_up_to(4, "-H", f"Last-Event-ID: {position}", url)
    assert [two, three, *(data for _, data in again)] == ["2", "3", "3", "4"]


def test_compression_works_both_ways_and_through_an_upgrade(tab, serve):
    server = serve({"apps": [APP.config(compression=True)]}, console=False)
    texts = ["short", "é☕𝄞 " * 1000, "".join(map(chr, range(0x4E00, 0x5200)))]
    with Proxy(server.port) as proxy:
        ann, bob = tab.connect("ann", proxy.port), tab.connect("bob", server.port)
        for client in (ann, bob):
            client.join("private-a")
        extensions = ann.run("return pusher.connection.connection.transport.socket.extensions")
        assert extensions.startswith("permessage-deflate")
        for times in (1, 2):
            for text in texts:
                python_sdk(server.port).trigger("private-a", "said", text)
                ann.run(f"pusher.channel('private-a').trigger('client-said', {text!r})")
            assert ann.wait("private-a said", 3 * times) == texts * times
            assert bob.wait("private-a client-said", 3 * times) == texts * times
            if times == 1:
                server.upgrade()
        assert len(proxy.uploaded) < len("".join(texts).encode())  # Half of what was sent.
        assert ann.seen("states") == ["connected"]


def test_a_browsers_requests_live_through_an_upgrade_and_the_holder_over_tls(tab, serve, tmp_path):
    server = serve(certificate(tmp_path), console=False)
    port = int(server.tls_address.rpartition(":")[2])
    clients = [tab.connect(link, port, link, forceTLS=True) for link in FALLBACKS]
    for client in clients:
        client.join("private-a")
    tab.page.evaluate(LISTEN, f"https://{server.tls_address}{path_for('private-a')}")
    seen(tab.page, "pusher:subscription_succeeded", 1)
    with Holder(server):
        for number, move in enumerate((server.upgrade, partial(replace, server))):
            move()
            python_sdk(server.port).trigger("private-a", "n", str(number))
    for client in clients:
        assert (client.wait("private-a n", 2), client.seen("states")) == ([0, 1], ["connected"])
    assert [data for data, _ in seen(tab.page, "n", 2)] == ["0", "1"]
    assert len(seen(tab.page, "pusher:subscription_succeeded", 1)) == 1
