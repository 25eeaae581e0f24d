"""The add-on's rewind, resume and keep, and members who change, in Chromium."""

import json

import pytest
from playwright.sync_api import Error

from tests.sdks.tab import LINKS, SUBSCRIBED, assert_got

pytestmark = pytest.mark.slow

CLIENTS = pytest.mark.parametrize(("link", "echo"), [*((link, False) for link in LINKS), ("ws", True)])


@pytest.fixture
def position_of(call):
    def position_of(channel, number):
        event = {"channel": channel, "name": "n", "data": str(number), "info": "position"}
        return call("POST", "events", event)["channels"][channel]

    return position_of


def draw(client, channel):
    """A page whose state is the numbers that it has drawn. Returns those that it had kept."""
    return client.run(f"""
        Keepwire.rewind(pusher, '{channel}', 100);
        const kept = Keepwire.keep(pusher, '{channel}', () => seen.drawn);
        seen.drawn = [...kept ?? []];
        join('{channel}').bind('n', n => note('drawn', n));
        return kept""")


@CLIENTS
def test_a_rewind_comes_first_and_handlers_get_positions(recovering, publish, channels, link, echo):
    publish(channels, range(1, 6))
    ann = recovering(link=link, echo=echo)
    for channel in channels:
        ann.run(f"""Keepwire.rewind(echo ?? pusher, '{channel}', 3);
            join('{channel}').bind('n', (_, {{position}}) =>
                note('{channel}', [position, Keepwire.position(echo ?? pusher, '{channel}')]))""")
        ann.wait(f"{channel} {SUBSCRIBED}")
    publish(channels, [6])
    assert_got(ann, channels, range(3, 7))
    for channel in channels:
        given, asked = zip(*ann.seen(channel), strict=True)
        assert given == asked and [each["seq"] for each in given] == [3, 4, 5, 6]
    assert ann.seen("losses") == []


def test_echos_listeners_and_a_users_get_positions(recovering, position_of, name):
    user = recovering(f"kept{name}", echo=True)
    user.sign_in()
    user.run(f"""const handler = (_, {{position}}) => note('positions', position);
        pusher.user.bind('n', handler);
        echo.private('kept-{name}').listen('.n', handler).subscribed(() => note('ready'))""")
    user.wait("ready")
    expected = [position_of(each, 1) for each in (f"private-kept-{name}", f"#server-to-user-kept{name}")]
    assert user.wait("positions", 2) == expected


def test_a_cut_in_the_middle_of_a_rewind_neither_loses_nor_repeats(recovering, proxy, publish, channels):
    publish(channels := channels[:1], range(100))
    ann = recovering()
    proxy.cut_after(4000)
    ann.run(f"Keepwire.rewind(pusher, '{channels[0]}', '1h'); join('{channels[0]}')")
    assert_got(ann, channels, range(100))
    assert proxy.connections == 2 and ann.seen("losses") == []


def test_a_rules_rewind_comes_once_and_can_be_declined(recovering, proxy, publish, name):
    publish(channels := [f"rewound-{name}"], range(5))
    ann, bob = recovering(), recovering("bob")
    bob.run(f"Keepwire.rewind(pusher, '{channels[0]}', 0)")
    for client in (ann, bob):
        client.join(channels[0])
    proxy.cut()
    publish(channels, [5])
    assert_got(ann, channels, [3, 4, 5])
    assert_got(bob, channels, [5])


def test_a_start_that_is_gone_is_reported(recovering, publish, position_of, name):
    rewound, resumed = f"brief-a-{name}", f"brief-b-{name}"
    position = json.dumps(position_of(resumed, 0))
    publish([rewound, resumed], range(1, 11))
    ann = recovering()
    ann.run(f"""Keepwire.rewind(pusher, '{rewound}', 100); Keepwire.resume(pusher, '{resumed}', {position});
        join('{rewound}'); join('{resumed}')""")
    losses = [{"channel": rewound, "reason": "trimmed"}, {"channel": resumed, "reason": "unrecoverable"}]
    assert ann.wait("losses", 2) == losses
    publish([resumed], [11])
    assert_got(ann, [rewound], range(6, 11))
    assert_got(ann, [resumed], [11])


def test_a_page_goes_back_to_its_back_ends_position_past_stragglers(
    recovering, proxy, publish, position_of, name
):
    ann, channel = recovering(), f"kept-{name}"
    position = json.dumps(position_of(channel, 1))
    publish([channel], [2])
    ann.join(channel)
    proxy.stall()
    publish([channel], [3])  # On its way to the subscription that is about to end.
    ann.run(f"""pusher.unsubscribe('{channel}');
        Keepwire.resume(pusher, '{channel}', {position}); join('{channel}')""")
    proxy.resume()
    ann.wait(f"{channel} {SUBSCRIBED}", 2)
    publish([channel], [4])
    assert_got(ann, [channel], [2, 3, 4])


def test_an_effect_that_react_runs_twice_rewinds_once(recovering, publish, name):
    publish([channel := f"kept-{name}"], [1, 2])
    ann, rewind = recovering(), f"Keepwire.rewind(pusher, '{channel}', 10)"
    effect = f"{rewind}; pusher.subscribe('{channel}')"
    ann.run(f"{effect}; pusher.unsubscribe('{channel}'); {effect}; join('{channel}')")
    assert_got(ann, [channel], [1, 2])
    assert ann.seen("losses") == []


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ("rewind(pusher, 'joined', 1)", "before subscribing"),
        ("resume(pusher, 'other', {epoch: 'a', seq: '1'})", "takes a position"),
        ("keep(pusher, 'other')", "takes a function"),
        ("updateMember(pusher, 'joined')", "not a joined presence channel"),
    ],
)
def test_a_call_that_could_not_work_says_so(recovering, call, error):
    ann = recovering()
    ann.join("joined")
    with pytest.raises(Error, match=error):
        ann.run(f"return Keepwire.{call}")


@pytest.mark.parametrize("link", LINKS)
def test_a_reload_goes_on_from_the_state_that_was_kept(tab, recovering, publish, name, link):
    publish([channel := f"private-kept-{name}"], [1, 2])
    ann = recovering(link=link)
    assert draw(ann, channel) is None
    ann.through("drawn", 2)
    earlier = ann.socket_id
    tab.page.reload()
    publish([channel], [-1], socket_id=earlier)
    publish([channel], [3, 4])
    ann = recovering(link=link)
    assert draw(ann, channel) == [1, 2]
    assert_got(ann, [channel], [3, 4])
    assert (ann.seen("drawn"), ann.seen("losses")) == ([1, 2, 3, 4], [])


@pytest.mark.parametrize("mishap", ["loss", "unsubscribe", "full storage"])
def test_a_state_that_cannot_be_trusted_is_not_brought_back(tab, recovering, publish, name, mishap):
    publish([channel := f"brief-{name}"], range(1, 5))
    ann = recovering()
    draw(ann, channel)
    ann.through("drawn", 4)
    if mishap == "full storage":
        ann.run("seen.drawn = ['x'.repeat(6e6)]")
    elif mishap == "unsubscribe":
        ann.run(f"dispatchEvent(new Event('pagehide')); pusher.unsubscribe('{channel}')")
    else:
        tab.page.reload()
        publish([channel], range(5, 12))
        ann = recovering()
        assert draw(ann, channel) == [1, 2, 3, 4]
        assert ann.wait("losses") == [{"channel": channel, "reason": "unrecoverable"}]
    tab.page.reload()
    ann = recovering()
    assert draw(ann, channel) is None
    assert ann.wait("drawn", 4)[0] == (7 if mishap == "loss" else 1)


@CLIENTS
def test_a_member_changes_its_info_for_everyone(recovering, backend, call, name, link, echo):
    room = f"presence-{name}"
    ann, bob = recovering(name, link=link, echo=echo), recovering("bob", link=link, echo=echo)
    for client in (ann, bob):
        client.join(room)
    if echo:
        bob.run(f"echo.join('{name}').listen('.pusher:member_updated', member => note('echo', member))")
    backend.names[name] = "Zoë"
    ann.run(f"return Keepwire.updateMember(echo ?? pusher, '{room}')")
    ann.wait(f"{room} pusher:member_updated")
    call("POST", f"channels/{room}/users/bob", {"user_info": {"name": "Rob"}})
    changed = [{"id": name, "info": {"name": "Zoë"}}, {"id": "bob", "info": {"name": "Rob"}}]
    for client, me in zip((ann, bob), changed, strict=True):
        assert client.wait(f"{room} pusher:member_updated", 2) == changed
        members = client.run(f"return {{...pusher.channel('{room}').members}}")
        assert (members["count"], members["me"]) == (2, me)
        assert members["members"] == {each["id"]: each["info"] for each in changed}
    assert bob.seen("echo") == (changed if echo else [])


def test_a_deleted_event_moves_the_position_and_reaches_no_handler(recovering, publish, call, name):
    publish([channel := f"private-encrypted-kept-{name}"], [1, 2, 3])
    call("DELETE", f"channels/{channel}/history/2")
    ann = recovering()
    ann.run(f"Keepwire.rewind(pusher, '{channel}', 10); join('{channel}')")
    assert_got(ann, [channel], [1, 3])
    assert ann.seen("losses") == []


@pytest.mark.parametrize("echo", [False, True], ids=["pusher-js", "echo"])
def test_stock_clients_pass_over_the_internal_events(tab, server, publish, call, name, echo):
    channels = [f"{kind}rewound-{name}" for kind in ("", "private-encrypted-", "presence-")]
    publish(channels, [1, 2])
    ann = tab.connect("ann", server.port, echo=echo)
    ann.run("pusher.connection.bind('message', ({event}) => note('frames', event))")
    ann.run("pusher.bind_global(event => note('global', event))")
    for channel in channels:
        call("DELETE", f"channels/{channel}/history/1")
        ann.join(channel)
        gap = json.dumps({"event": "pusher_internal:gap", "channel": channel, "data": "{}"})
        ann.run(f"pusher.connection.connection.transport.onMessage({{data: {gap!r}}})")  # Needs a cluster.
    call("POST", f"channels/{channels[-1]}/users/ann", {"user_info": 7})
    publish(channels, [3])
    assert_got(ann, channels, [2, 3])
    internal = {f"pusher_internal:{each}" for each in ("deleted", "gap", "member_updated")}
    assert internal <= set(ann.seen("frames")) and set(ann.seen("global")) == {"n"}
    assert ann.run("return Object.keys(seen).filter(topic => /_internal|updated|errors/.test(topic))") == []
