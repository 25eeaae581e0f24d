"""Server-sent events."""

import time

import pytest

from tests.support.http_clients import EventSource


@pytest.fixture(params=["one_node", pytest.param("two_nodes", marks=pytest.mark.slow)])
def layout(request):
    return request.param


@pytest.fixture
def stream(site):
    async def stream(*channels, app="main", last_id=None, headers=None, **params):
        headers = (headers or {}) | ({"Last-Event-ID": last_id} if last_id else {})
        source = EventSource(await site.open_socket())
        return await source.start(site.apps[app], *channels, headers=headers, **params)

    return stream


def token(app, *channels, lasts=60):
    expires = int(time.time()) + lasts
    return f"{expires}.{app.sign(' '.join(['sse', str(expires), *channels]))}"


@pytest.mark.parametrize("others", [(), ("other",)], ids=["alone", "mixed"])
async def test_an_event_has_its_name_and_its_data_whatever_they_hold(stream, api, name, others):
    source = await stream(name, *others)
    assert (await source.subscribed(1 + len(others)))[0] == {"channel": name}
    assert source.head.headers["X-Accel-Buffering"] == "no"
    texts = ["one", "", "a\n\nevent: forged\nid: 9\n", " \u2028 \U0001f600", "a\r\nb\rc"]
    for text in texts:
        await api.publish(name, "my\nevent", text)
    events = await source.take(len(texts))
    assert [(each.name, each.data) for each in events] == [
        ("my event", text) for text in (*texts[:4], "a\nb\nc")
    ]
    assert {each.last_id for each in events} == {f"{name} -,-" if others else "-"}


@pytest.mark.parametrize("count", [1, 3])
async def test_the_last_id_resumes_exactly_from_any_event(stream, api, name, count):
    channels = [f"kept-{name}-{number}" for number in range(count)]
    await api.publish(channels, data="before")
    source = await stream(*channels)
    await source.subscribed(count)
    ids = [source.last_id]
    for number in range(6):
        await api.publish(channels[number % count], data=str(number))
        ids.append((await source.next()).last_id)
    for seen, last_id in enumerate(ids):
        again = await stream(*channels, last_id=last_id)
        events = await again.take(1 + count + 6 - seen)
        assert sorted(each.data for each in events if each.name == "e") == list(map(str, range(seen, 6)))
        assert all('"recovered":true' in each.data for each in events if "succeeded" in each.name)
        assert again.last_id.split()[-1] == ids[-1].split()[-1]


@pytest.mark.parametrize(
    ("kind", "last_id"), [("kept", "other-5"), ("kept", "\t nonsense,,"), ("plain", "-")]
)
async def test_a_stream_that_cannot_recover_is_told(stream, name, kind, last_id):
    source = await stream(channel := f"{kind}-{name}", last_id=last_id)
    assert await source.subscribed() == [{"channel": channel, "recovered": False}]


async def test_a_rewind_can_be_resumed_from_its_very_start(stream, api, name):
    for data in "abc":
        await api.publish(channel := f"kept-{name}", data=data)
    source = await stream(channel, rewind=2)
    assert await source.subscribed() == [{"channel": channel, "trimmed": False}]
    again = await stream(channel, rewind=1, last_event_id=source.last_id)
    await again.subscribed()
    assert [each.data for each in (*await source.take(2), *await again.take(2))] == list("bcbc")


async def test_a_private_channel_needs_a_token_for_just_these_channels(site, stream, api, name):
    app, channels = api.app, (f"private-{name}", "public")
    wrong = {
        "": "auth_missing",
        token(app, channels[0]): "bad_signature",
        token(site.apps["other"], *channels): "bad_signature",
        token(app, *channels, lasts=-1): "token_expired",
        token(app, *channels, lasts=10**12): "token_expired",
    }
    for given, cause in wrong.items():
        head = (await stream(*channels, token=given)).head
        assert (head.status, head.cause) == (401, cause)
    source = await stream(*channels, token=token(app, *channels))
    await source.subscribed(2)
    await (await site.subscriber(channels[0])).send("client-e", "hello", channel=channels[0])
    assert (await source.expect("client-e")).data == "hello"


@pytest.mark.parametrize(
    "channels", [(), ("a#b",), ("presence-a",), ("#server-to-user-1",), tuple(map(str, range(51)))]
)
async def test_what_a_stream_cannot_have_is_refused(stream, channels):
    assert (await stream(*channels)).head.status == 400


async def test_origins_are_checked(stream):
    heads = [
        (await stream("a", app="origins", headers=headers)).head
        for headers in (
            {"Origin": "https://a.example.com"},
            {"Referer": "https://a.example.com/b"},
            {"Origin": "https://evil.test"},
            {},
        )
    ]
    assert [each.status for each in heads] == [200, 200, 403, 403]


async def test_streams_count_as_connections_and_a_browser_is_told_to_come_back(site, stream):
    sources = [await stream("a", app="full") for _ in range(2)]
    assert (await stream("a", app="full")).head.status == 429
    browser = await stream("a", app="full", headers={"Accept": "text/event-stream"})
    assert browser.head.status == 200 and b"retry: 15000" in await browser.sock.read_to_end()
    for source in sources:
        source.abort()
    await site.wait_for_figures("full", connections=0)
