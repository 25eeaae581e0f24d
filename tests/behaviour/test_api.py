import hashlib
import json
import time
from dataclasses import replace

import pytest

from tests.support.api import Api, App, fetch

EVENT = b'{"name":"e","channel":"a","data":"{}"}'


class TestPublishing:
    async def test_the_answer_is_exactly_200_with_an_object(self, api, name):
        response = await api.try_publish(name)
        assert (response.status, response.body) == (200, b"{}")
        assert response.headers["Content-Type"].startswith("application/json")

    async def test_one_call_reaches_100_channels(self, site, api, name):
        client, channels = await site.connect(), [f"{name}-{n}" for n in range(100)]
        for channel in channels:
            await client.subscribe(channel)
        await api.publish(channels)
        assert sorted(message["channel"] for message in await client.take(100)) == sorted(channels)

    async def test_a_channel_that_is_listed_twice_gets_the_event_once(self, site, api, name):
        client = await site.subscriber(name)
        await api.publish([name, name])
        assert len(await site.received(client, name)) == 1

    async def test_socket_id_excludes_that_socket_from_that_event(self, site, api, name):
        clients = [await site.subscriber(name) for _ in range(3)]
        batch = [{"channel": name, "name": "e", "data": str(n)} for n in range(4)]
        batch[1]["socket_id"], batch[2]["socket_id"] = clients[0].socket_id, clients[1].socket_id
        await api.post("batch_events", {"batch": batch})
        await api.publish(name, data="4", socket_id=clients[2].socket_id)
        await api.publish(name, "end", socket_id="1.1")
        received = [[message.payload for message in await client.until("end")] for client in clients]
        assert received == [[0, 2, 3, 4], [0, 1, 3, 4], [0, 1, 2, 3]]

    async def test_info_gives_what_applies_and_leaves_out_the_rest(self, site, name):
        api, room = site.api("counting"), f"presence-{name}"
        for _ in range(2):
            await site.subscriber(room, "7", app="counting")
        await site.wait_for_subscribers(room, 2)
        assert await api.publish([room, name], info="user_count,subscription_count") == {
            "channels": {room: {"user_count": 1, "subscription_count": 2}, name: {"subscription_count": 0}}
        }
        event = {"channel": room, "name": "e", "data": ""}
        assert await api.post("batch_events", {"batch": [event]}) == {}
        answer = await api.post("batch_events", {"batch": [event, event | {"info": "user_count"}]})
        assert answer == {"batch": [{}, {"user_count": 1}]}

    async def test_a_full_batch_of_the_largest_events_fits_however_it_is_escaped(self, site, api, name):
        client, data = await site.subscriber(name), "\x01" * 100 * 1024
        batch = [{"channel": f"{name}-{n}" if n else name, "name": "e", "data": data} for n in range(10)]
        await api.post("batch_events", {"batch": batch})
        assert (await client.next())["data"] == data

    async def test_size_is_measured_in_decoded_utf8_bytes(self, site):
        api = site.api("small")
        await api.publish("a", data="\u00e9" * 50)
        response = await api.try_publish("a", data="\u00e9" * 50 + "x")
        assert response.status == 413 and "100" in response.text

    @pytest.mark.parametrize(
        ("change", "word"),
        [
            ({"name": None}, "name"),
            ({"name": ""}, "name"),
            ({"name": "x" * 201}, "name"),
            ({"name": "pusher:error"}, "pusher:"),
            ({"name": "pusher_internal:member_added"}, "pusher_internal:"),
            ({"channel": None}, "channel"),
            ({"channel": "a b"}, "channel"),
            ({"channel": "x" * 201}, "channel"),
            ({"channel": None, "channels": []}, "channel"),
            ({"channel": None, "channels": [5]}, "channels"),
            ({"channel": None, "channels": [f"c{n}" for n in range(101)]}, "100"),
        ],
    )
    async def test_a_bad_event_is_refused_with_its_cause(self, api, change, word):
        event = {key: value for key, value in (json.loads(EVENT) | change).items() if value is not None}
        response = await api.request("POST", "events", event)
        assert response.status == 400 and response.cause
        assert word in response.text

    @pytest.mark.parametrize(
        "body",
        [
            b"",
            b"{",
            b"[]",
            EVENT.replace(b"{}", b"\xff"),
            pytest.param(EVENT[:-1] + b',"x":' + b"[" * 100_000 + b"]" * 100_000 + b"}", id="too-deep"),
        ],
    )
    async def test_a_body_that_is_not_an_event_is_refused(self, api, body):
        assert (await api.request("POST", "events", body)).status == 400

    @pytest.mark.parametrize(
        ("bad", "status"),
        [([{"channel": "a b"}], 400), ([{"data": "x" * 102_401}], 413), ([{}] * 10, 400)],
        ids=["name", "size", "count"],
    )
    async def test_a_batch_with_a_fault_delivers_none_of_its_events(self, site, api, name, bad, status):
        client, good = await site.subscriber(name), {"channel": name, "name": "e", "data": ""}
        response = await api.request("POST", "batch_events", {"batch": [good, *(good | b for b in bad)]})
        assert response.status == status
        assert await site.received(client, name) == []


class TestReading:
    async def test_the_list_has_occupied_channels_by_prefix(self, site, api, name):
        for channel in (f"{name}-a", f"{name}-b", f"x{name}"):
            await site.subscriber(channel)
        await api.publish(f"{name}-empty")
        listed = await api.get("channels", filter_by_prefix=name)
        assert listed == {"channels": {f"{name}-a": {}, f"{name}-b": {}}}
        assert f"x{name}" in (await api.get("channels"))["channels"]

    async def test_presence_channels_give_users_and_their_count(self, site, api, name):
        room = f"presence-{name}"
        for user_id in (7, "7", "8"):
            await site.subscriber(room, user_id)
        listed = await api.get("channels", filter_by_prefix=room, info="user_count")
        assert listed == {"channels": {room: {"user_count": 2}}}
        assert await api.get(f"channels/{room}", info="user_count") == {"occupied": True, "user_count": 2}
        users = (await api.get(f"channels/{room}/users"))["users"]
        assert sorted(users, key=str) == [{"id": "7"}, {"id": "8"}]

    @pytest.mark.parametrize(
        ("path", "info"),
        [
            ("channels/a/users", None),
            ("channels/a b", None),
        ],
    )
    async def test_asking_for_what_does_not_apply_is_an_error(self, api, path, info):
        assert (await api.request("GET", path, info=info)).status == 400

    async def test_unknown_routes_apps_and_methods_are_refused(self, api):
        assert (await api.request("GET", "nothing")).status == 404
        assert (await api.request("GET", "events")).status in (404, 405)
        stranger = Api(api.address, App("999", "nobody", "x"))
        assert (await stranger.request("GET", "channels")).status in (401, 404)


class TestSigning:
    @pytest.mark.parametrize(
        ("params", "word"),
        [
            ({"auth_key": "wrong"}, "key"),
            ({"auth_key": None}, "auth_key"),
            ({"auth_timestamp": 1_700_000_000}, "clock"),
            ({"auth_timestamp": "9" * 5000}, "auth_timestamp"),
            ({"auth_timestamp": "nan"}, "auth_timestamp"),
            ({"auth_timestamp": None}, "auth_timestamp"),
            ({"body_md5": "0" * 32}, "body_md5"),
            ({"body_md5": None}, "body_md5"),
        ],
    )
    async def test_a_refusal_says_which_part_was_wrong(self, api, params, word):
        response = await api.request("POST", "events", EVENT, **params)
        assert response.status == 401 and word in response.text

    async def test_a_wrong_secret_is_shown_the_signed_text_but_never_the_signature(self, api):
        now = int(time.time())
        guesser = Api(api.address, replace(api.app, secret="guess"))
        response = await guesser.request("GET", "channels", auth_timestamp=now)
        query = f"auth_key={api.app.key}&auth_timestamp={now}&auth_version=1.0"
        assert response.status == 401 and query in response.text
        assert api.app.sign(f"GET\n/apps/{api.app.id}/channels\n{query}") not in response.text
        assert api.app.secret not in response.text

    @pytest.mark.parametrize("path", ["channels", "channels/a", "channels/kept-a/history", "stats"])
    async def test_nothing_is_read_without_a_signature(self, api, path):
        assert (await fetch(api.address, f"/apps/{api.app.id}/{path}")).status == 401

    @pytest.mark.parametrize(("skew", "status"), [(-560, 200), (560, 200), (-640, 401), (640, 401)])
    async def test_clocks_may_differ_by_ten_minutes(self, api, skew, status):
        assert (await api.request("GET", "channels", auth_timestamp=int(time.time()) + skew)).status == status

    async def test_the_signature_covers_path_query_and_body(self, api):
        target = api.target("GET", "channels/a", info="")
        for changed in (target.replace("/a?", "/b?"), target + "&x=1", target[:-4] + "%C3%A9"):
            assert (await fetch(api.address, changed)).status == 401
        target = api.target("POST", "events", EVENT)
        for body in (EVENT.replace(b'"a"', b'"b"'), b""):
            assert (await fetch(api.address, target, "POST", body)).status == 401

    async def test_the_hash_of_an_empty_body_is_accepted_as_python_sends_it(self, api):
        assert await api.get("channels/a", body_md5=hashlib.md5(b"").hexdigest()) == {"occupied": False}

    @pytest.mark.parametrize(
        ("value", "on_the_wire"),
        [("a,b;c=@", "a,b;c=@"), ("a,b;c=@", "a%2Cb%3Bc%3D%40"), ("a+b", "a+b"), ("a b", "a+b")],
    )
    async def test_each_sdks_way_of_escaping_a_query_is_understood(self, api, value, on_the_wire):
        target = api.target("GET", "channels", filter_by_prefix=value)
        start, end = target.index("filter_by_prefix="), target.index("&auth_signature")
        target = f"{target[:start]}filter_by_prefix={on_the_wire}{target[end:]}"
        assert (await fetch(api.address, target)).json() == {"channels": {}}

    async def test_keys_may_be_signed_as_sent_or_in_lower_case(self, api):
        await api.get("channels", Extra="1")
        target = api.target("GET", "channels", extra="1").replace("extra", "Extra")
        assert (await fetch(api.address, target)).status == 200

    async def test_the_decoded_path_is_what_is_signed(self, api):
        assert await api.post("users/a b/terminate_connections", {}) == {}

    async def test_the_previous_secret_still_signs_during_a_rotation(self, site, name):
        api = site.api("rotated")
        client = await site.connect("rotated")
        client.app = replace(api.app, secret="the-one-before")
        await client.subscribe(f"private-{name}")
        for app in (api.app, client.app):
            await Api(api.address, app).publish(f"private-{name}")
            await client.expect("e")
