"""Starting from the past, positions in answers, and reading and deleting history."""

import time

import pytest

from tests.support.waiting import eventually

DELETED = "pusher_internal:deleted"


@pytest.fixture
def fill(site):
    async def fill(channel, numbers, size=0):
        requests = [site.api().publish_wire(channel, data=str(n).ljust(size)) for n in numbers]
        assert {answer.status for answer in await (await site.open_socket()).pipeline(requests)} == {200}

    return fill


@pytest.fixture
def rewound(site):
    """The acknowledgement, and the data of the `count` events that follow it, after which nothing may."""

    async def rewound(channel, count, **fields):
        client = await site.connect()
        acknowledgement = await client.subscribe(channel, **fields)
        seen = [each["data"] for each in await client.take(count)]
        assert await site.received(client, channel) == []
        return acknowledgement, "".join(seen)

    return rewound


@pytest.mark.parametrize(
    ("kind", "rewind", "expected", "trimmed"),
    [
        ("kept", 3, "678", False),
        ("kept", "3", "678", False),
        ("kept", 500, "12345678", False),
        ("kept", "5m", "12345678", False),
        ("short", 5, "45678", False),
        ("short", 6, "45678", True),
        ("short", "1h", "45678", True),
        ("rewound", None, "78", False),
        ("rewound", 1, "8", False),
        ("rewound", 0, "", None),
        ("plain", 3, "", True),
    ],
)
async def test_a_rewind_gives_the_last_events_first(fill, rewound, name, kind, rewind, expected, trimmed):
    await fill(channel := f"{kind}-{name}", range(1, 9))
    acknowledgement, seen = await rewound(channel, len(expected), rewind=rewind)
    assert (seen, acknowledgement.get("trimmed")) == (expected, trimmed)
    assert acknowledgement.payload.get("trimmed") == trimmed
    assert acknowledgement.get("after") == (8 - len(expected) if expected else None)


async def test_a_rewind_by_age_leaves_out_what_is_older(fill, site, name):
    await fill(channel := f"kept-{name}", ["old"])
    old = time.time()
    await eventually(lambda: time.time() > old + 0.3)
    await fill(channel, ["new"])
    acknowledgement = await (await site.connect()).subscribe(channel, rewind="290ms")
    is_late = time.time() > old + 0.58  # Then "new" may be too old as well.
    assert acknowledgement["trimmed"] is False and acknowledgement["after"] in ((1, 2) if is_late else (1,))


async def test_a_rewind_under_traffic_has_each_event_once_and_in_order(site, fill, name):
    await fill(channel := f"presence-kept-{name}", range(300), size=2000)
    client, back_end = await site.connect(), await site.open_socket()
    await client.send("pusher:subscribe", client.subscription(channel, "7", rewind=5000))
    await back_end.pipeline([site.api().publish_wire(channel, data=str(n)) for n in range(300, 400)])
    assert [each.payload for each in (await client.take(401))[1:]] == list(range(400))


async def test_a_resume_comes_before_a_rewind(fill, rewound, site, name):
    epoch = (await site.subscriber(channel := f"rewound-{name}")).acknowledgement["epoch"]
    await fill(channel, range(1, 5))
    assert (await rewound(channel, 1, resume={"epoch": epoch, "seq": 3}))[1] == "4"


@pytest.mark.parametrize("rewind", [-1, "soon", "5 m", 10**12])
async def test_a_bad_rewind_is_refused_with_the_forms_that_exist(site, rewind):
    client = await site.connect()
    await client.send("pusher:subscribe", {"channel": "kept-a", "rewind": rewind})
    assert '"5m"' in (await client.expect("pusher:error")).payload["message"]


async def test_a_publish_can_answer_with_each_channels_position(site, api, name):
    kept, other, plain = f"kept-{name}", f"kept-other-{name}", f"plain-{name}"
    client = await site.subscriber(kept)
    await api.publish(kept)
    answer = (await api.publish([plain, kept, other], info="position"))["channels"]
    event = (await client.take(2))[1]
    assert answer[kept] == {"epoch": event["epoch"], "seq": 2} and answer[other]["seq"] == 1
    assert answer[plain] == {}
    batch = [{"name": "e", "channel": kept, "info": info} for info in ("position", None, "position")]
    answers = (await api.post("batch_events", {"batch": batch}))["batch"]
    assert [each.get("seq") for each in answers] == [3, None, 5]


@pytest.mark.parametrize(("count", "size", "limit"), [(25, 0, 7), (25, 0, 100), (30, 100_000, 100)])
async def test_history_reads_backwards(api, fill, name, count, size, limit):
    await fill(channel := f"kept-{name}", range(1, count + 1), size)
    seen, before = [], 2**53
    while before:
        page = await api.get(f"channels/{channel}/history", before=before, limit=limit)
        seen, before = [*seen, *(each["seq"] for each in page["events"])], page["next"]
        assert len(page["events"]) <= limit and sum(len(each["data"]) for each in page["events"]) < 2.1e6
    assert seen == list(range(count, 0, -1))
    between = await api.get(f"channels/{channel}/history", before=6, after=3)
    assert ([each["seq"] for each in between["events"]], between["next"]) == ([5, 4], None)


@pytest.mark.parametrize("seq", [1, 2, 3])
async def test_a_deleted_event_leaves_a_mark_so_that_resumes_go_on(site, api, fill, name, seq):
    epoch = (await site.subscriber(channel := f"kept-{name}")).acknowledgement["epoch"]
    await fill(channel, "abc")
    for _ in range(2):
        assert (await api.request("DELETE", f"channels/{channel}/history/{seq}", epoch=epoch)).status == 200
    expected = [(n, DELETED, "{}") if n == seq else (n, "e", data) for n, data in enumerate("abc", 1)]
    client = await site.connect()
    assert (await client.subscribe(channel, resume={"epoch": epoch, "seq": 0}))["recovered"]
    assert [(each["seq"], each.event, each["data"]) for each in await client.take(3)] == expected
    events = (await api.get(f"channels/{channel}/history"))["events"]
    assert [(each["seq"], each["name"], each["data"]) for each in events] == expected


async def test_a_deletion_that_cannot_be_meant_is_refused(api, fill, name):
    await fill(channel := f"kept-{name}", "a")
    path = f"channels/{channel}/history"
    refused = [await api.request("DELETE", f"{path}/{seq}") for seq in (2, 0, "x")]
    refused.append(await api.request("DELETE", f"{path}/1", epoch="another"))
    assert [each.status for each in refused] == [404, 400, 400, 409]
    assert [each["data"] for each in (await api.get(path))["events"]] == ["a"]


async def test_after_deleting_a_history_only_those_who_had_all_of_it_recover(site, api, fill, rewound, name):
    live = await site.subscriber(channel := f"kept-{name}")
    await fill(channel, "abc")
    epoch = (await live.take(3))[0]["epoch"]
    assert (await api.request("DELETE", f"channels/{channel}/history")).status == 200
    assert (await api.get(f"channels/{channel}/history"))["events"] == []
    await fill(channel, "d")
    assert (await live.next())["seq"] == 4
    whole, seen = await rewound(channel, 1, resume={"epoch": epoch, "seq": 3})
    behind, _ = await rewound(channel, 0, resume={"epoch": epoch, "seq": 2})
    assert (whole["recovered"], seen, behind["recovered"]) == (True, "d", False)
    assert (await rewound(channel, 3, rewind=100))[0]["trimmed"]


async def test_a_cache_by_name_gives_the_last_event_of_each_and_follows_deletions(site, api, rewound, name):
    channel = f"cache-named-{name}"
    for event, price in (("AAPL", "1"), ('say "x"', "2"), ("AAPL", "3"), ("MSFT", "4")):
        await api.publish(channel, event, price)
    await api.request("DELETE", f"channels/{channel}/history/4")
    assert (await rewound(channel, 2))[1] == "23"
    await api.request("DELETE", f"channels/{channel}/history")
    await (await site.subscriber(channel)).expect("pusher:cache_miss")


async def test_a_cache_by_name_has_bounds_and_says_so(site, api, name):
    many, large = f"cache-named-many-{name}", f"cache-named-large-{name}"
    requests = [api.publish_wire(many, f"e{n}") for n in range(1003)]
    requests += [api.publish_wire(large, f"e{n}", "x" * 100_000) for n in range(7)]
    await (await site.open_socket()).pipeline(requests)
    events = await site.received(await site.subscriber(many), many)
    assert [each.event for each in events] == [f"e{n}" for n in range(3, 1003)]
    events = await site.received(await site.subscriber(large), large)
    assert [each.event for each in events] == [*(f"e{n}" for n in range(2, 7)), "pusher:error"]
