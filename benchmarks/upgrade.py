"""Upgrades in a row under load; a few at a half and a quarter of the connections; a few with more state.

Last come 200,000 channels, without history and with it. --upgrades 0 --smaller-upgrades 0 runs only those,
and --channels 0 leaves them out. --program names another keepwire to put through them.
"""

import asyncio
import gc
import json
from statistics import median

import uvloop

from benchmarks.rig import PinnedServer, Scorecard, begin, show, show_rounds
from benchmarks.shapes import servers
from keepwire.cli.common import ask_keeper
from keepwire.tools.bench.load import Load
from keepwire.tools.bench.usage import usage_of
from tests.support.client import SUBSCRIBED, RawSocket, frame
from tests.support.server import APP, is_alive
from tests.support.waiting import eventually, wait_until

FANOUT = 10
PROBE_INTERVAL = 0.004  # One client gets events this often, so that its longest gap is the pause.
FOR_EVER = 86_400
CHANNELS_EACH, CHANNELS_A_PUBLISH = 1000, 100  # The most that are allowed.
SAMPLE_EVERY = 20


def upgrade(server):
    """Asks the keeper directly: starting `keepwire upgrade` would take the load's core from it."""
    old = [child["pid"] for child in server.status()["children"]]
    answer = ask_keeper(server.data_dir, "upgrade", timeout=120)
    wait_until(lambda: not any(map(is_alive, old)), 60)
    server.wait_ready()
    return answer["pause_ms"]


def send_signed(client, event, signed, **data):
    data["auth"] = APP.auth(client.socket_id, *signed)
    client.send(json.dumps({"event": f"pusher:{event}", "data": data}).encode())


async def settle_in(server, clients):
    """Each signs in, and joins a channel of its own and a presence channel of ten."""
    for number, client in enumerate(clients):
        own, room = f"private-user-{number}", f"presence-room-{number // FANOUT}"
        user = json.dumps({"id": str(number)})
        member = json.dumps({"user_id": str(number), "user_info": {"name": f"User {number}"}})
        send_signed(client, "signin", ("", "user", "", user), user_data=user)
        send_signed(client, "subscribe", (own,), channel=own)
        send_signed(client, "subscribe", (room, member), channel=room, channel_data=member)
        if number % 100 == 0:
            await asyncio.sleep(0.05)

    async def all_in():
        stats = await server.api().get("stats")
        return stats["users"] == stats["occupancy"]["presence_members"] == len(clients)

    await eventually(all_in)


async def measure(server, connections, upgrades, rate, card, *, lived_in=False):
    state = ", with sign-ins, presence and history" if lived_in else ""
    print(f"\n{connections:,} {'TLS ' if server.tls_address else ''}connections{state}, {upgrades} upgrades")
    gaps, pauses, memory, descriptors = [], [], [], []
    async with Load(server.target()) as load:
        await load.grow(connections // FANOUT, FANOUT)
        if lived_in:
            await settle_in(server, list(load.subscribers()))
        crowd = list(load.channels)
        probe = await load.subscribe(load.add_channel())
        gc.freeze()
        traffic = asyncio.gather(
            load.schedule(FOR_EVER, len(crowd) / (rate - 1 / PROBE_INTERVAL), crowd),
            load.schedule(FOR_EVER, PROBE_INTERVAL, [probe.channel]),
        )
        await asyncio.sleep(2)
        show("longest gap before any upgrade, ms", probe.longest_gap * 1000)
        for _ in range(upgrades):
            probe.longest_gap = 0
            pauses.append(await asyncio.to_thread(upgrade, server))
            await asyncio.sleep(0.3)
            gaps.append(probe.longest_gap * 1000)
            usage = await asyncio.to_thread(usage_of, server.process.pid)
            memory.append(usage.memory / 2**20)
            descriptors.append(usage.descriptors - load.api.connections)  # The pool grows in a pause.
        traffic.cancel()
        await asyncio.gather(traffic, return_exceptions=True)
        await load.settle()
        card.faultless(load.take())

    card.at_most("median pause that the server reports, ms", median(pauses), 100)
    show_rounds("gap that a client sees, ms", [round(gap) for gap in gaps])
    card.at_most("longest gap, ms", max(gaps), 100)
    card.at_most(
        f"memory after the last upgrade, MB ({memory[0]:.0f} after the first)", memory[-1], memory[0] * 1.05
    )
    card.at_most("descriptors after the last upgrade, against the first", descriptors[-1], descriptors[0])
    return median(gaps)


def split(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def places(messages):
    return {message["channel"]: (message.get("epoch"), message.get("seq")) for message in messages}


async def publish_to_each(server, names):
    async with await RawSocket.open(server.address) as publisher:
        for part in split(names, CHANNELS_A_PUBLISH):
            body = {"name": "e", "channels": part, "data": "{}"}
            await publisher.write(server.api().wire("POST", "events", body))
            (await publisher.response()).json()


async def measure_many_channels(server, options, card, history):
    state = "with" if history else "without"
    print(f"\n{options.channels:,} channels {state} history, and beside them:", end="")
    names = [f"room-{number}" for number in range(options.channels)]
    if history:
        await publish_to_each(server, names)
    crowd, before, after = {}, {}, {}
    for part in split(names, CHANNELS_EACH):
        client = await RawSocket.connect(server.address, APP)
        subscribes = (json.dumps({"event": "pusher:subscribe", "data": {"channel": name}}) for name in part)
        await client.write(b"".join(map(frame, subscribes)))
        before |= places([await client.expect(SUBSCRIBED) for _ in part][::SAMPLE_EVERY])
        crowd[client] = part[::SAMPLE_EVERY]

    await measure(server, 100, options.channel_upgrades, options.rate, card)

    for client, sample in crowd.items():
        await publish_to_each(server, sample)
        after |= places(await client.take(len(sample)))
        client.abort()
    card.at_least("sampled channels that still deliver", len(after.keys() & before.keys()), len(before))
    if history:
        unbroken = sum(seq == 1 and after.get(name) == (epoch, 2) for name, (epoch, seq) in before.items())
        card.at_least("sampled channels whose numbering goes on", unbroken, len(before))


def with_many_channels(options, card, history):
    # The crowd answers no ping, and the default bounds on history hold fewer channels.
    app = APP.config(max_history_size="1GB", channels=[{"match": "*", "history": 100}] if history else [])
    program = options.program and servers.find("--program", options.program)
    budget = None if program else "4GB"  # Release 0.1.0 has no such setting.
    with servers.release(program, options.tls, apps=[app], ping_interval=300, memory_budget=budget) as server:
        uvloop.run(measure_many_channels(server, options, card, history))


if __name__ == "__main__":
    options = begin(
        __doc__,
        connections=10_000,
        rate=1000,
        upgrades=50,
        smaller_upgrades=5,
        tls=False,
        channels=200_000,
        channel_upgrades=3,
        program="",
    )
    card, gaps = Scorecard(), {}
    for share, upgrades in (
        (1, options.upgrades),
        (2, options.smaller_upgrades),
        (4, options.smaller_upgrades),
    ):
        if upgrades:
            with PinnedServer(options.tls) as server:
                gaps[share] = uvloop.run(
                    measure(server, options.connections // share, upgrades, options.rate, card)
                )
    if options.smaller_upgrades:
        with PinnedServer(
            options.tls, apps=[APP.config(channels=[{"match": "*", "history": 100}])]
        ) as server:
            upgrades = 2 * options.smaller_upgrades
            uvloop.run(measure(server, options.connections, upgrades, options.rate, card, lived_in=True))
    if options.channels:
        with_many_channels(options, card, history=False)
        with_many_channels(options, card, history=True)
    print()
    if options.tls and options.upgrades:
        card.at_most("median gap over TLS, ms", gaps[1], 40)
    for share in sorted(gaps.keys() - {1}):
        card.at_most(
            f"growth of the median gap for {share} times the connections", gaps[1] / gaps[share], share
        )
    card.exit()
