"""The real pusher-js and Laravel Echo, in Chromium."""

import pytest

from tests.support.nginx import nginx
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

KINDS = ["", "private-", "private-encrypted-", "presence-"]
ORDER = {"id": 7, "note": 'café "☕" \\ 𝄞'}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_channel_delivers(tab, server, sdk, name, kind):
    ann = tab.connect("ann", server.port)
    ann.join(kind + name)
    sdk.trigger(kind + name, "paid", ORDER)
    assert ann.wait(f"{kind}{name} paid") == [ORDER]


@pytest.mark.parametrize("kind", KINDS)
def test_a_cache_channel_reports_a_miss_and_then_gives_latecomers_the_last_event(
    tab, server, sdk, name, kind
):
    channel = f"{kind}cache-{name}"
    early, late = tab.connect("early", server.port), tab.connect("late", server.port)
    early.join(channel)
    early.wait(f"{channel} pusher:cache_miss")
    sdk.trigger(channel, "price", {"n": 1})
    sdk.trigger(channel, "price", {"n": 2})
    late.join(channel)
    assert late.wait(f"{channel} price") == [{"n": 2}]


def test_presence_follows_joins_and_leaves(tab, server, name):
    room = f"presence-{name}"
    ann = tab.connect("ann", server.port)
    assert ann.join(room)["me"] == {"id": "ann", "info": {"name": "Ann"}}
    bob = tab.connect("bob", server.port)
    assert bob.join(room)["members"] == {"ann": {"name": "Ann"}, "bob": {"name": "Bob"}}
    bob.run("pusher.disconnect()")
    member = {"id": "bob", "info": {"name": "Bob"}}
    assert ann.wait(f"{room} pusher:member_removed") == [member]
    assert ann.seen(f"{room} pusher:member_added") == [member]


@pytest.mark.parametrize(("kind", "metadata"), [("private-", {}), ("presence-", {"user_id": "ann"})])
def test_a_client_event_reaches_the_others_only(tab, server, sdk, name, kind, metadata):
    channel = kind + name
    ann, bob = tab.connect("ann", server.port), tab.connect("bob", server.port)
    ann.join(channel)
    bob.join(channel)
    bob.run(f"pusher.channel('{channel}').bind('client-typing', (...all) => note('typing', all))")
    ann.run(f"pusher.channel('{channel}').trigger('client-typing', {{on: true}})")
    [[data, *rest]] = bob.wait("typing")
    assert (data, rest[0] if rest else {}) == ({"on": True}, metadata)
    sdk.trigger(channel, "end", {})
    ann.wait(f"{channel} end")
    assert ann.seen(f"{channel} client-typing") == []


def test_subscribers_are_told_their_number(tab, server, name):
    ann, bob = tab.connect("ann", server.port), tab.connect("bob", server.port)
    ann.join(name)
    bob.join(name)
    assert ann.wait(f"{name} pusher:subscription_count", 2) == [{"subscription_count": n} for n in (1, 2)]


def test_a_wrong_signature_fails_that_subscription_alone(tab, server, name):
    ann = tab.connect("ann", server.port)
    ann.run("join('private-forged')")
    assert ann.wait("private-forged pusher:subscription_error")[0]["status"] == 401
    ann.join(f"private-{name}")
    assert ann.seen("states") == ["connected"]


def test_a_signed_in_user_gets_own_events_until_terminated(tab, server, sdk, name):
    user = tab.connect(name, server.port)
    user.sign_in()
    sdk.send_to_user(name, "notice", ORDER)
    assert user.wait("user notice") == [ORDER]
    sdk.terminate_user_connections(name)
    user.wait_for_state("disconnected")
    assert 4009 in user.seen("errors")


def test_a_watchlist_follows_a_friend_coming_and_going(tab, server, name):
    ann = tab.connect("ann", server.port, watchlist=name)
    ann.run("pusher.user.watchlist.bind_global((_, event) => note('all', event))")
    ann.sign_in()
    friend = tab.connect(name, server.port)
    friend.sign_in()
    online, offline = ({"name": state, "user_ids": [name]} for state in ("online", "offline"))
    ann.through("all", online)
    friend.run("pusher.disconnect()")
    wait_until(lambda: ann.seen("all")[-2:] == [online, offline])


def test_pings_are_answered_so_an_idle_client_stays(tab, server):
    ann = tab.connect("ann", server.port, activityTimeout=50)
    ann.run("pusher.connection.bind('message', ({event}) => note(event))")
    ann.wait("pusher:pong", 3)
    assert ann.seen("states") == ["connected"]


def test_an_unknown_key_stops_the_client_for_good(tab, server):
    tab.page.evaluate("port => start({name: 'lost', key: 'unknown', port})", server.port)
    tab.page.wait_for_function("clients.lost.pusher.connection.state == 'disconnected'")
    assert 4001 in tab.page.evaluate("clients.lost.seen.errors")


def test_wss_works_behind_nginx_under_a_path_prefix(tab, serve, name):
    server = serve({"path_prefix": "/realtime"}, console=False)
    with nginx(server.port, prefix="/realtime") as port:
        ann, bob = (tab.connect(user, port, forceTLS=True, wsPath="/realtime") for user in ("ann", "bob"))
        ann.join(f"private-{name}")
        bob.join(f"private-{name}")
        ann.run(f"pusher.channel('private-{name}').trigger('client-hello', {{to: 'bob'}})")
        assert bob.wait(f"private-{name} client-hello") == [{"to": "bob"}]
        tab.page.add_script_tag(url=f"https://127.0.0.1:{port}/realtime/keepwire.js")
        assert tab.page.evaluate("typeof Keepwire.recover") == "function"


@pytest.mark.parametrize(
    ("method", "kind"), list(zip(["channel", "private", "encryptedPrivate", "join"], KINDS, strict=True))
)
def test_echo_hears_laravels_class_names_and_dotted_names(tab, server, sdk, name, method, kind):
    ann = tab.connect("ann", server.port, echo=True)
    ann.run(f"""echo.{method}('{name}').subscribed(() => note('ready'))
        .listen('OrderPaid', data => note('class', data))
        .listen('.order.paid', data => note('dotted', data))""")
    ann.wait("ready")
    sdk.trigger(kind + name, "App\\Events\\OrderPaid", ORDER)
    sdk.trigger(kind + name, "order.paid", ORDER)
    assert ann.wait("class") == ann.wait("dotted") == [ORDER]


def test_echo_has_presence_whispers_and_to_others(tab, server, sdk, name):
    ann, bob = (tab.connect(user, server.port, echo=True) for user in ("ann", "bob"))
    for client in (ann, bob):
        client.run(f"""echo.join('{name}').here(users => note('here', users))
            .joining(user => note('joining', user)).leaving(user => note('leaving', user))
            .listenForWhisper('typing', data => note('typing', data))
            .listen('.said', n => note('said', n))""")
        client.wait("here")
    assert sorted(user["name"] for user in bob.seen("here")[0]) == ["Ann", "Bob"]
    assert ann.wait("joining") == [{"name": "Bob"}]

    bob.run(f"echo.join('{name}').whisper('typing', {{on: true}})")
    assert ann.wait("typing") == [{"on": True}]

    sdk.trigger(f"presence-{name}", "said", "1", socket_id=ann.run("return echo.socketId()"))
    sdk.trigger(f"presence-{name}", "said", "2")
    assert (ann.through("said", 2), bob.through("said", 2)) == ([2], [1, 2])

    bob.run(f"echo.leave('{name}')")
    assert ann.wait("leaving") == [{"name": "Bob"}]


def test_echo_reports_a_refused_channel(tab, server):
    ann = tab.connect("ann", server.port, echo=True)
    ann.run("echo.private('forged').error(error => note('refused', error.status))")
    assert ann.wait("refused") == [401]
