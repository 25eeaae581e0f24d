"""Which tenants a worker names in its figures."""

from time import monotonic

from keepwire.limits.overload import Overload, Shed


async def test_among_many_tenants_it_names_the_lately_busy_the_large_and_the_shed(start):
    node = await start()
    veterans = [node.scheduler.share_of(f"app:old-{number}") for number in range(500)]
    for share in veterans:
        share.seconds = 1000.0
    busy, large, shed = (node.scheduler.share_of(f"app:{name}") for name in ("busy", "large", "shed"))
    node.shares.observe_load(0, monotonic())
    busy.seconds, busy.waited = 1.0, 3.0
    node.hub.apps.memory.add(large, 5000)
    node.gateway.shedding.tenants[shed] = overload = Overload(1)
    overload.level = Shed.READS

    named = {share["owner"]: share for share in node.shares.report()["shares"]}
    assert len(named) < 60
    assert 0 < 2 * named["app:busy"]["recent"]["busy"] < named["app:busy"]["recent"]["waiting"]
    assert named["app:old-0"]["recent"] == {"busy": 0, "waiting": 0}
    assert named["app:large"]["memory"] == {"tables": 5000}
    assert named["app:shed"]["shedding"] == "reads"


async def test_use_stops_being_recent(start):
    node = await start()
    now = monotonic()
    node.shares.observe_load(0, now - 12)
    node.app.share.seconds += 1
    recent = []
    for ago in (6, 0):
        node.shares.observe_load(0, now - ago)
        recent += [
            each["recent"]["busy"] for each in node.shares.report()["shares"] if each["owner"] == "app:1"
        ]
    assert recent[0] > 0 == recent[1]


async def test_old_handshakes_and_strangers_are_not_recent(start):
    node = await start()
    node.scheduler.handshakes.seconds = node.scheduler.strangers.waited = 1000.0
    node.shares.observe_load(0, monotonic())
    (anonymous,) = [each for each in node.shares.report()["shares"] if each["owner"] == "anonymous"]
    assert anonymous["recent"] == {"busy": 0, "waiting": 0}
