"""The add-on with the real pusher-js and Echo in Chromium, behind a proxy that is cut and stalled."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.sdks.tab import LINKS, SUBSCRIBED, assert_got, go_offline
from tests.support.services import require
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("link", "echo"), [*((link, False) for link in LINKS), ("ws", True)])
def test_a_cut_loses_nothing_on_any_kind_of_channel(recovering, proxy, publish, channels, link, echo):
    ann = recovering(link=link, echo=echo)
    for channel in channels:
        ann.join(channel)
    publish(channels, range(5))
    assert_got(ann, channels, range(5))
    proxy.stall()
    publish(channels, range(5, 10))  # The server sends these, and they die on the way.
    proxy.cut()
    publish(channels, range(10, 15))
    proxy.resume()
    ann.wait(f"{channels[0]} {SUBSCRIBED}", 2)
    publish(channels, range(15, 20))  # These race with the other channels' replays.
    assert_got(ann, channels, range(20))
    assert ann.seen("losses") == []


@pytest.mark.parametrize("link", LINKS)
def test_a_client_that_gives_up_on_a_silent_link_loses_nothing(recovering, proxy, publish, channels, link):
    ann = recovering(link=link, activityTimeout=300, pongTimeout=1000)
    for channel in channels:
        ann.join(channel)
    proxy.stall()
    publish(channels, range(5))  # These still arrive, on the socket that pusher-js will have abandoned.
    ann.wait_for_state("connecting")
    proxy.resume()
    publish(channels, range(5, 10))
    assert_got(ann, channels, range(10))
    assert ann.seen("losses") == []


@pytest.mark.parametrize("link", ["ws", "xhr_polling"])  # pusher-js gives streaming up after two cuts.
def test_a_cut_in_the_middle_of_a_replay_loses_nothing(recovering, proxy, publish, channels, link):
    ann, channels = recovering(link=link), channels[:1]
    ann.join(channels[0])
    go_offline(proxy)
    publish(channels, range(100))
    proxy.cut_after(4000)
    proxy.resume()
    assert_got(ann, channels, range(100))
    assert proxy.connections >= 3


def test_killing_the_worker_loses_nothing(recovering, server, proxy, publish, channels):
    ann = recovering()
    for channel in channels:
        ann.join(channel)
    publish(channels, range(5))
    proxy.stall()
    publish(channels, range(5, 10))
    killed = server.worker_pid
    os.kill(killed, signal.SIGKILL)
    proxy.cut()
    wait_until(lambda: server.worker_pid not in (killed, None))
    server.wait_ready()
    publish(channels, range(10, 15))
    proxy.resume()
    publish(channels, range(15, 20))
    assert_got(ann, channels, range(20))
    assert ann.seen("losses") == []


def test_a_sender_does_not_get_back_events_that_excluded_it(recovering, proxy, publish, channels):
    ann, channels = recovering(), channels[:1]
    ann.join(channels[0])
    for reconnects in (1, 2):
        publish(channels, [-reconnects], socket_id=ann.socket_id)
        proxy.cut()
        ann.wait(f"{channels[0]} {SUBSCRIBED}", reconnects + 1)
    publish(channels, [1])
    assert_got(ann, channels, [1])


def test_a_loss_is_reported_whole_and_recovery_works_again_afterwards(recovering, proxy, publish, name):
    ann, channels = recovering(), [f"brief-{name}"]
    ann.join(channels[0])
    go_offline(proxy)
    publish(channels, range(20))
    proxy.resume()
    ann.wait("losses")
    go_offline(proxy)
    publish(channels, [20, 21])
    proxy.resume()
    assert_got(ann, channels, [20, 21])
    assert ann.seen("losses") == [{"channel": channels[0], "reason": "unrecoverable"}]


def test_a_channel_left_while_offline_starts_afresh(recovering, proxy, publish, channels):
    ann, channels = recovering(), channels[:1]
    ann.join(channels[0])
    go_offline(proxy)
    ann.wait_for_state("connecting")
    ann.run(f"pusher.unsubscribe('{channels[0]}')")
    publish(channels, [1])
    proxy.resume()
    ann.join(channels[0])
    publish(channels, [2])
    assert_got(ann, channels, [2])


def test_events_to_a_user_are_recovered_too(recovering, proxy, sdk, name):
    user = recovering(f"kept{name}")
    user.sign_in()
    go_offline(proxy)
    sdk.send_to_user(user.name, "n", "1")
    proxy.resume()
    assert user.wait("user n") == [1]


def test_only_the_add_on_tells_of_a_reconnect_without_history(tab, recovering, proxy, publish, sdk, name):
    plain, user = tab.connect("plain", proxy.port), recovering(name)
    pairs = [(plain, f"kept-{name}"), (user, name)]
    channels = [channel for _, channel in pairs]
    for client, channel in pairs:
        client.join(channel)
    user.sign_in()
    assert user.seen("losses") == []
    go_offline(proxy)
    publish(channels, [1])
    sdk.send_to_user(name, "n", "1")
    proxy.resume()
    for client, channel in pairs:
        client.wait(f"{channel} {SUBSCRIBED}", 2)
        publish([channel], [2])
        assert_got(client, [channel], [2])
    lost = [{"channel": channel, "reason": "no_history"} for channel in (name, f"#server-to-user-{name}")]
    assert user.wait("losses", 2) == lost


def test_a_channel_joined_before_the_add_on_came_is_not_lost_in_silence(tab, server, proxy, name):
    ann = tab.connect("ann", proxy.port)
    ann.join(channel := f"kept-{name}")
    tab.page.add_script_tag(url=f"http://{server.address}/keepwire.js")
    assert ann.run("return Keepwire.recover(pusher, {onLoss: loss => note('losses', loss)})") is None
    proxy.cut()
    assert ann.wait("losses") == [{"channel": channel, "reason": "unrecoverable"}]


@pytest.mark.parametrize(
    ("frames", "delivered", "gaps"),
    [
        pytest.param("a1 a2 a2 a1 a3", [1, 2, 3], 0, id="duplicates"),
        pytest.param("a1 a5", [1, 5], 0, id="holes"),
        pytest.param("a1 gap:a7 a6 a8", [1, 8], 1, id="announced gap"),
        pytest.param("a1 gap: a2", [1, 2], 1, id="gap without a position"),
        pytest.param("a1 a2 b1 b2", [1, 2, 1, 2], 1, id="new epoch"),
        pytest.param("b1 b2", [1, 2], 0, id="first event of an empty channel"),
        pytest.param("b2", [2], 1, id="first event missed"),
    ],
)
def test_duplicates_are_swallowed_and_gaps_reported(tab, recovering, frames, delivered, gaps):
    """One healthy node never sends these, so they are put into the real pusher-js's transport."""
    ann = recovering()
    ann.run("pusher.connection.connection.transport.send = () => true; join('c')")
    script = [{"event": "pusher_internal:subscription_succeeded", "data": "{}", "epoch": "a", "seq": 0}]
    for word in frames.split():
        event = "pusher_internal:gap" if word.startswith("gap:") else "n"
        position = {} if word == "gap:" else {"epoch": word[-2], "seq": int(word[-1])}
        script.append({"event": event, "data": word[-1], **position})
    ann.run(f"""const {{transport}} = pusher.connection.connection;
        for (const frame of {script})
            transport.onMessage({{data: JSON.stringify({{channel: 'c', ...frame}})}})""")
    assert ann.seen("c n") == delivered
    assert ann.seen("losses") == [{"channel": "c", "reason": "gap"}] * gaps


def test_the_module_is_typed_for_the_real_clients_and_refuses_anything_else():
    here = Path(__file__).parent
    node, tsc = require("node"), here / "../../web/node_modules/typescript/bin/tsc"
    flags = ["--ignoreConfig", "--noEmit", "--strict", "--skipLibCheck", "--module", "preserve"]
    subprocess.run([node, tsc, *flags, "typed.mts"], cwd=here, check=True)
    script = "import {recover} from '../../src/keepwire/static/keepwire.mjs'; recover({})"
    result = subprocess.run([node, "--input-type=module", "-e", script], cwd=here, capture_output=True)
    assert b"recover() takes a Pusher instance" in result.stderr
