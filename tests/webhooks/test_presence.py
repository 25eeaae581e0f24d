ROOM = "presence-room"


async def test_leaving_is_announced_after_the_delay(start, receiver):
    rig = start(receiver)
    for user_id, present in ((None, True), ("ann", True), ("ann", False), (None, False)):
        rig.presence(ROOM, user_id, present)
    rig.skip(2.9)
    await rig.counted(pending=0, delivered=2)
    rig.skip(0.2)
    await rig.idle()
    assert receiver.events == [
        {"name": "channel_occupied", "channel": ROOM},
        {"name": "member_added", "channel": ROOM, "user_id": "ann"},
        {"name": "member_removed", "channel": ROOM, "user_id": "ann"},
        {"name": "channel_vacated", "channel": ROOM},
    ]


async def test_a_return_within_the_delay_causes_no_webhook_and_a_later_one_does(start, receiver):
    rig = start(receiver)
    rig.presence(ROOM, "ann", True)
    for _ in range(3):
        rig.presence(ROOM, "ann", False)
        rig.skip(2)
        rig.presence(ROOM, "ann", True)
    rig.skip(10)
    await rig.counted(pending=0, delivered=1)
    rig.presence(ROOM, "ann", False)
    rig.skip(4)
    rig.presence(ROOM, "ann", True)
    await rig.idle()
    assert [name for name, _ in receiver.summary] == ["member_added", "member_removed", "member_added"]


async def test_a_webhook_may_ask_for_leaving_alone(start, receiver):
    rig = start({"url": receiver.url, "events": ["channel_vacated"]})
    rig.presence("news", None, True)
    rig.presence("news", None, False)
    rig.skip(4)
    await rig.idle()
    assert receiver.summary == [("channel_vacated", "news")]


async def test_with_no_room_to_wait_leaving_is_announced_at_once(start, receiver):
    rig = start(receiver)
    rig.service.absence_budget.limit = 200
    rig.presence(ROOM, "ann", False)
    rig.presence(ROOM, "bob", False)
    await rig.idle()
    assert receiver.summary == [("member_removed", "bob")]


async def test_after_a_restart_only_those_who_stay_away_are_retracted_and_only_once(start, receiver):
    rig = start(receiver)
    odd = 'a\n"b"\\ \0 😀'
    for channel, user_id in ((ROOM, None), (ROOM, "ann"), (ROOM, odd), (ROOM, ""), ("news", None)):
        rig.presence(channel, user_id, True)
    await rig.idle()
    receiver.accepted.clear()

    await rig.restart()
    rig.presence(ROOM, None, True)
    rig.presence(ROOM, "ann", True)
    rig.skip(29)
    assert rig.counters["pending"] == 0
    rig.skip(2)
    await rig.idle()
    assert sorted(receiver.summary) == [
        ("channel_vacated", "news"),
        *(("member_removed", u) for u in ("", odd)),
    ]
    receiver.accepted.clear()

    await rig.restart()
    rig.skip(31)
    await rig.idle()
    assert receiver.summary == [("member_removed", "ann"), ("channel_vacated", ROOM)]


async def test_a_channel_is_not_vacated_before_its_missing_members_are_removed(start, receiver):
    rig = start({"url": receiver.url, "events": ["member_removed", "channel_vacated"]})
    rig.presence(ROOM, None, True)
    rig.presence(ROOM, "ann", True)
    await rig.restart()
    await rig.upgrade()
    for user_id, present in ((None, True), ("bob", True), ("bob", False), (None, False)):
        rig.presence(ROOM, user_id, present)
    rig.skip(4)
    rig.skip(30)
    await rig.idle()
    assert [subject for _, subject in receiver.summary] == ["bob", "ann", ROOM]
