"""Requests of the official PHP SDK 7.2.6, which Laravel publishes with, as php/record.py recorded them."""

import json
import re
import time
from pathlib import Path
from urllib.parse import unquote

import pytest

from keepwire.protocol.signing import SignatureError, check_request
from tests.sdks.php.record import EVENT, ORDER
from tests.support.client import SUBSCRIBED
from tests.support.server import APP

REQUESTS = json.loads((Path(__file__).parent / "php/requests.json").read_text())
USER_CHANNEL = "#server-to-user-7"
COUNTS = {"user_count": 1, "subscription_count": 1}


def parts(request):
    method, target, _ = request.split(" ", 2)
    path, query = target.split("?")
    return method, unquote(path), query, request.partition("\r\n\r\n")[2].encode()


def restamped(request):
    """The same bytes but for the time and the signature, since a signature lasts ten minutes."""
    request = re.sub(r"auth_timestamp=\d+", f"auth_timestamp={int(time.time())}", request)
    method, path, query, _ = parts(request)
    signed = sorted(unquote(pair) for pair in query.split("&") if not pair.startswith("auth_signature="))
    signature = APP.sign(f"{method}\n{path}\n{'&'.join(signed)}")
    return re.sub(r"auth_signature=\w+", f"auth_signature={signature}", request).encode()


@pytest.mark.parametrize("name", REQUESTS)
def test_the_recorded_signature_was_good_at_the_time_and_only_with_this_secret(name):
    then = int(re.search(r"auth_timestamp=(\d+)", REQUESTS[name])[1])
    check_request(*parts(REQUESTS[name]), APP.key, [APP.secret], then)  # It raises if not.
    with pytest.raises(SignatureError, match="invalid auth_signature"):
        check_request(*parts(REQUESTS[name]), APP.key, ["another"], then)


@pytest.mark.slow
async def test_replayed_requests_have_their_effects_and_answers(server, connect, open_socket):
    client, php = await connect(server), await open_socket(server)
    await client.signin("7")
    for channel in ("orders", "private-encrypted-orders", USER_CHANNEL, "presence-room"):
        await client.send("pusher:subscribe", client.subscription(channel))
        await client.until(SUBSCRIBED)

    async def replay(name):
        await php.write(restamped(REQUESTS[name]))
        return (await php.response()).json()

    async def next_event():
        while (message := await client.next()).event != EVENT["name"]:
            pass
        return message["channel"], message.payload

    for name, channels, answer in [
        ("one channel", ["orders"], {}),
        ("several channels", ["orders", "presence-room"], {}),
        ("counts", ["presence-room"], {"channels": {"presence-room": COUNTS}}),
        ("batch", ["orders", "presence-room"], {}),
        ("send to user", [USER_CHANNEL], {}),
    ]:
        assert await replay(name) == answer
        assert [await next_event() for _ in channels] == [(channel, ORDER) for channel in channels]

    assert await replay("encrypted") == {}
    assert set((await next_event())[1]) == {"nonce", "ciphertext"}
    assert await replay("channels") == {"channels": {"presence-room": {"user_count": 1}}}
    assert await replay("no channels") == {"channels": {}}
    assert await replay("channel") == {"occupied": True, **COUNTS}
    assert await replay("users") == {"users": [{"id": "7"}]}
    assert await replay("terminate") == {}
    assert await client.closed() == 4009
