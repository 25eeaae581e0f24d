"""A session on a link that has no socket."""

import json

from keepwire.protocol.signing import sign
from keepwire.pusher.session import Session
from keepwire.settings.tenancy import App
from tests.support.fake_link import FakeLink
from tests.support.waiting import eventually
from tests.support.worker import APP, message

KEPT = {"channels": [{"match": "kept", "history": 100}]}
SUCCEEDED = "pusher_internal:subscription_succeeded"


def open_session(node):
    link = FakeLink(node.app.share)
    link.heard_at = node.scheduler.now
    link.receiver, greeting = Session.open(node.gateway, node.app, link)
    link.write(greeting)
    return link


def send(link, event, **data):
    link.receiver.on_message(json.dumps({"event": event, "data": data}).encode(), True)


def join(link, user_id):
    data = json.dumps({"user_id": user_id})
    auth = "key:" + sign("secret", f"{link.receiver.socket_id}:presence-room:{data}")
    send(link, "pusher:subscribe", channel="presence-room", auth=auth, channel_data=data)


async def test_members_hear_of_each_other_and_of_events(start):
    node = await start()
    ann, bob = open_session(node), open_session(node)
    join(ann, "ann")
    join(bob, "bob")
    await node.publish("presence-room")
    await eventually(lambda: "e" in bob.events())
    bob.close(1000, "")
    await eventually(lambda: len(ann.messages) == 5)
    assert ann.events()[1:] == [
        SUCCEEDED,
        "pusher_internal:member_added",
        "e",
        "pusher_internal:member_removed",
    ]
    assert bob.events() == ["pusher:connection_established", SUCCEEDED, "e"]


async def test_links_of_two_kinds_share_a_channel(start):
    node = await start()
    link, peer = open_session(node), await node.client()
    send(link, "pusher:subscribe", channel="news")
    await peer.say(message("pusher:subscribe", {"channel": "news"}), b"succeeded")
    await node.publish("news", data="for both")
    assert (await peer.say(b"", b"for both")).startswith(b"\x81")
    assert link.messages[-1] == {"event": "e", "channel": "news", "data": "for both"}


async def test_a_silent_client_is_pinged_and_then_closed(start):
    node = await start()
    link = open_session(node)
    for pings, code in ((1, None), (1, 4201)):
        node.scheduler.now = link.deadline
        link.receiver.on_timer()
        assert (link.pings, link.closed_with) == (pings, code)


async def test_a_replay_ends_if_history_is_turned_off_while_a_page_is_being_read(start):
    node = await start(KEPT)
    for _ in range(3):
        await node.publish("kept")
    epoch = node.broker.store.recoverable(node.policy, "kept").epoch
    reads, read = [], node.broker.history
    node.broker.history = lambda *arguments: reads.append(arguments)
    reader = open_session(node)
    send(reader, "pusher:subscribe", channel="kept", resume={"epoch": epoch, "seq": 0})
    await eventually(lambda: reads)

    node.policy.update(App(**APP), node.policy.quota, stored=False)
    send(open_session(node), "pusher:subscribe", channel="kept")
    read(*reads.pop())
    node.policy.update(App(**APP | KEPT), node.policy.quota, stored=False)
    await node.publish("kept", data="afterwards")

    await eventually(lambda: reader.messages[-1]["data"] == "afterwards")
    assert "pusher_internal:gap" in reader.events()
    assert not node.app.channels["kept"].replaying
