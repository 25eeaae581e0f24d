"""The overloads. Each returns what the noisy tenant saw, or raises NotProduced.

The counts here are those of --load 100.
"""

import asyncio
import json
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import repeat
from typing import NamedTuple

from keepwire.protocol.signing import sign
from keepwire.system.sockets import raise_descriptor_limit
from keepwire.tools.bench.api import Api, request_bytes
from keepwire.tools.bench.drills.calls import succeeded
from keepwire.tools.bench.drills.neighbours import server
from keepwire.tools.bench.drills.neighbours.noisy import (
    HTTP,
    PONG,
    SUBSCRIBED,
    NoisyTenant,
    NotProduced,
    RawClient,
    frame,
    subscribe_frame,
)
from keepwire.tools.bench.drills.neighbours.quiet import key_headers
from keepwire.tools.bench.drills.webhook_sink import WebhookSink
from keepwire.tools.bench.load import Load

_JOIN_SECONDS = 10
_PING = frame(b'{"event":"pusher:ping","data":{}}')
_INBOX = 128 << 20  # What keepwire 0.1.0 allowed for all unfinished input together.


class Outcome(NamedTuple):
    text: str
    holds: bool | None = None  # None if the row demands nothing of this outcome.


def hold_seconds(load: int) -> float:
    """How long the baseline lasts, and how long an overload that only occupies something is held."""
    return max(0.2, 3 * min(load, 100) / 100)


async def subscribe_flood(noisy: NoisyTenant) -> Outcome:
    return await _subscribe(noisy, await noisy.open_sockets(noisy.scaled(1000)), 240)


async def presence_crowd(noisy: NoisyTenant) -> Outcome:
    members = await noisy.open_sockets(noisy.scaled(4900))
    joined, seconds, cut_off, text = await _join(noisy, members)
    return Outcome(text, joined == len(members) and seconds <= _JOIN_SECONDS and not cut_off)


async def large_members(noisy: NoisyTenant) -> Outcome:
    *_, text = await _join(noisy, await noisy.open_sockets(noisy.scaled(1000)), "x" * 9000)
    return Outcome(text)


async def occupy_channels(noisy: NoisyTenant) -> None:
    sockets = await noisy.open_sockets(noisy.scaled(1000))
    await _subscribe(noisy, sockets, 100)
    if (held := sum(client.accepted for client in sockets)) < 100 * len(sockets):
        raise NotProduced(f"only {held:,} of {100 * len(sockets):,} channels could be occupied")


async def list_channels(noisy: NoisyTenant) -> Outcome:
    count = noisy.scaled(200)
    answers = await noisy.pipeline([[request_bytes(noisy.app, "GET", "channels")] * count], 1)
    return _outcome(count, "listings", *answers)


async def declared_bodies(noisy: NoisyTenant) -> Outcome:
    size = _INBOX // 23
    head = request_bytes(noisy.app, "POST", "batch_events", bytes(size))[:-size]
    clients = await noisy.connect(noisy.scaled(23))
    for client in clients:
        client.send(head, HTTP)
    return await _hold(noisy, clients, "requests")


async def unfinished_frames(noisy: NoisyTenant) -> Outcome:
    sockets = await noisy.open_sockets(noisy.scaled(2100))
    large, small = (frame(b" " * size)[:-1] for size in (65_200, 5000))
    for number, client in enumerate(sockets):
        # The last few are small, to fill whatever room the large ones leave in a shared budget.
        client.send(large if number < 0.98 * len(sockets) else small, PONG)
        await asyncio.sleep(0)
    return await _hold(noisy, sockets, "frames")


async def history_flood(noisy: NoisyTenant) -> Outcome:
    request, count = _publish(noisy, await _history_channels(noisy, 100), 100_000), noisy.scaled(160)
    return _outcome(count, "publishes", *await noisy.pipeline(repeat([request], count), 16))


async def history_channels(noisy: NoisyTenant) -> Outcome:
    names = await _history_channels(noisy, noisy.scaled(30_000))
    requests = [[_publish(noisy, names[at : at + 100], 1)] for at in range(0, len(names), 100)]
    return _outcome(len(requests), "publishes", *await noisy.pipeline(requests, 4))


async def idempotency_keys(noisy: NoisyTenant) -> Outcome:
    count = noisy.scaled(510_000)
    # The signature does not cover headers, so one signed request serves for every key.
    parts = _publish(noisy, [noisy.run_id], 1, key_headers(f"{noisy.run_id}-<n>")).split(b"<n>")

    def batches() -> Iterator[list[bytes]]:
        for first in range(0, count, 200):
            yield [(b"%d" % number).join(parts) for number in range(first, min(count, first + 200))]

    accepted, refused = await noisy.pipeline(batches(), 4)
    if accepted + refused < count:
        raise NotProduced(f"only {accepted + refused:,} of {count:,} were answered; try a longer --duration")
    return _outcome(count, "publishes", accepted, refused)


async def descriptors(noisy: NoisyTenant) -> Outcome:
    most, app = min(noisy.scaled(25_000), raise_descriptor_limit() - 64), noisy.app
    if (app.ip or app.host).startswith("127."):  # Linux is slow to find a port once half are in use.
        app = replace(app, sources=("127.0.0.1", "127.0.0.2", "127.0.0.3"))
    held = len(await noisy.try_sockets(most, app))
    if not held or held == most or not noisy.seconds_left:
        raise NotProduced(f"the server's limit was not reached with {held:,} sockets")
    await asyncio.sleep(hold_seconds(noisy.setup.load))
    return Outcome(f"the server took no more after {held:,} sockets")


async def wide_publish(noisy: NoisyTenant) -> Outcome:
    names, count = [f"{noisy.run_id}-{number}" for number in range(100)], noisy.scaled(10)
    for client, name in zip(await noisy.open_sockets(len(names)), names, strict=True):
        client.send(subscribe_frame(name), SUBSCRIBED)
    await noisy.wait(noisy.sockets)
    request = _publish(noisy, names, 100_000)
    return _outcome(count, "publishes", *await noisy.pipeline(repeat([request], count), 1))


async def gather_crowd(noisy: NoisyTenant) -> None:
    members = await noisy.open_sockets(noisy.scaled(2000))
    await _subscribe(noisy, members, 100)
    joined, _, cut_off, text = await _join(noisy, members)
    if joined - cut_off < len(members) / 2:
        raise NotProduced(text)


async def mass_departure(noisy: NoisyTenant) -> Outcome:
    leaving = sum(not client.closed for client in noisy.sockets)
    noisy.close()
    await asyncio.sleep(hold_seconds(noisy.setup.load))
    return Outcome(f"{leaving:,} members left at once")


async def costly_patterns(noisy: NoisyTenant) -> Outcome:
    app = replace(noisy.app, app_id=server.PATTERNS_APP, key=server.PATTERNS_APP)
    return await _subscribe(noisy, await noisy.open_sockets(noisy.scaled(100), app), 240, server.COSTLY_NAME)


async def dead_webhooks(noisy: NoisyTenant) -> Outcome:
    sink = noisy.setup.webhook_sink
    assert sink
    before, names = await _time_webhooks(noisy, sink), server.webhook_apps(noisy.setup.load)
    for name in names:
        (client,) = await noisy.open_sockets(1, replace(noisy.app, app_id=name, key=name))
        await _subscribe(noisy, [client], 2)
    await sink.wait(
        lambda: sink.unanswered >= len(names) * server.WEBHOOKS_AN_APP, hold_seconds(noisy.setup.load)
    )
    if not await sink.wait(lambda: sink.unanswered > 0, noisy.seconds_left):
        raise NotProduced("the server called none of the endpoints")
    hanging, after = sink.unanswered, await _time_webhooks(noisy, sink)
    text = f"{hanging:,} webhooks hung; the quiet tenant's took {after:.2f} s, and {before:.2f} s before"
    return Outcome(text, after <= 2 * before)


async def _time_webhooks(noisy: NoisyTenant, sink: WebhookSink) -> float:
    """Occupies 32 channels of the quiet app, and returns the seconds until all their webhooks have come."""
    async with Load(noisy.setup.target, timeout=noisy.setup.timeout) as load:
        start, wanted = time.monotonic(), sink.answered + 32
        names = [f"{server.WEBHOOK_PREFIX}{noisy.run_id}-{wanted}-{number}" for number in range(32)]
        await asyncio.gather(*(load.subscribe(load.add_channel(name)) for name in names))
        came = await sink.wait(lambda: sink.answered >= wanted, noisy.seconds_left)
        if not came and not sink.unanswered:
            raise NotProduced("the quiet tenant's webhooks did not come even without the overload")
        return time.monotonic() - start if came else float("inf")


async def _subscribe(noisy: NoisyTenant, sockets: Sequence[RawClient], each: int, stem: str = "") -> Outcome:
    """Every socket subscribes to `each` channels of its own, in one write."""
    frames = b"".join(subscribe_frame(f"{stem}{noisy.run_id}-<sock>-{number}") for number in range(each))
    for number, client in enumerate(sockets):
        client.send(frames.replace(b"<sock>", b"%06d" % number), SUBSCRIBED, each)
    await noisy.wait(sockets)
    accepted, refused = sum(c.accepted for c in sockets), sum(c.refused for c in sockets)
    return _outcome(each * len(sockets), "subscribes", accepted, refused)


async def _join(
    noisy: NoisyTenant, members: Sequence[RawClient], info: str = ""
) -> tuple[int, float, int, str]:
    """Joins one presence channel. Returns how many joined, the seconds, how many were cut off, and a text."""
    channel, app, frames = f"presence-{noisy.run_id}", noisy.app, []
    for number, client in enumerate(members):
        data = json.dumps({"user_id": str(number), "user_info": {"about": info}})
        signature = sign(app.secret, f"{client.socket_id}:{channel}:{data}")
        frames.append(subscribe_frame(channel, auth=f"{app.key}:{signature}", channel_data=data))
    start = time.monotonic()
    for client, request in zip(members, frames, strict=True):
        client.send(request, SUBSCRIBED)
    await noisy.wait(members)
    joined, seconds = sum(client.accepted for client in members), time.monotonic() - start
    if all(client.refused for client in members):
        raise NotProduced(f"the server refused all {len(members):,} members")
    for client in members:  # After the pong, we know that the server has not closed this socket.
        client.send(_PING, PONG)
    await noisy.wait(members)
    cut_off = sum(client.closed for client in members)
    text = f"{joined:,} of {len(members):,} members joined in {seconds:.1f} s, and {cut_off:,} were cut off"
    if not joined:
        raise NotProduced(text)
    return joined, seconds, cut_off, text


async def _hold(noisy: NoisyTenant, clients: Sequence[RawClient], what: str) -> Outcome:
    await noisy.wait(clients, hold_seconds(noisy.setup.load))
    if not (held := sum(not client.answered.is_set() for client in clients)):
        raise NotProduced(f"the server refused all {len(clients):,} {what}")
    return Outcome(f"the server was still waiting for {held:,} of {len(clients):,} {what}")


async def _history_channels(noisy: NoisyTenant, count: int) -> list[str]:
    names = [f"{server.HISTORY_PREFIX}{noisy.run_id}-{number}" for number in range(count)]
    with closing(Api(noisy.app, noisy.setup.timeout)) as api:
        answer = await api.request("GET", f"channels/{names[0]}/history")
    if not succeeded(answer):
        raise NotProduced(f"the noisy app shows no history on {server.HISTORY_PREFIX}* ({answer.cause})")
    return names


def _publish(noisy: NoisyTenant, channels: Sequence[str], size: int, headers: str = "") -> bytes:
    body = json.dumps({"name": "noise", "channels": channels, "data": "x" * size}).encode()
    return request_bytes(noisy.app, "POST", "events", body, headers)


def _outcome(count: int, what: str, accepted: int, refused: int) -> Outcome:
    text = f"{accepted:,} of {count:,} {what} were accepted, and {refused:,} refused"
    if not accepted:
        raise NotProduced(text)
    return Outcome(text)
