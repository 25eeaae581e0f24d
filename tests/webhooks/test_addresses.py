"""The rule is checked as a pure function. Requests go only to this test's own receiver on loopback."""

from ipaddress import ip_network

import pytest

from keepwire.webhooks.addresses import may_reach

NOT_PUBLIC = """
    127.0.0.1 127.255.0.9 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 192.0.0.192
    168.63.129.16 198.18.0.1 203.0.113.5 224.0.0.1 240.0.0.1 255.255.255.255
    :: ::1 fe80::1 fe80::1%eth0 fc00::1 fec0::1 ff0e::1 2001:db8::1 2001::1 2002:7f00:1::
    ::ffff:127.0.0.1 ::ffff:a00:1 ::127.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1
    localhost 2130706433 127.1 0x7f.0.0.1
"""


@pytest.mark.parametrize("host", NOT_PUBLIC.split())
def test_an_address_that_is_not_public_is_refused(host):
    assert not may_reach(host, ())


@pytest.mark.parametrize(
    "host", ["8.8.8.8", "172.32.0.1", "2606:4700::1", "::ffff:8.8.8.8", "64:ff9b::8.8.8.8"]
)
def test_a_public_address_is_allowed(host):
    assert may_reach(host, ())


def test_the_operator_can_allow_a_network():
    allowed = [ip_network("10.1.0.0/16"), ip_network("fd00::/8")]
    assert all(may_reach(host, allowed) for host in ("10.1.2.3", "::ffff:10.1.2.3", "fd00::1"))
    assert not any(may_reach(host, allowed) for host in ("10.2.0.1", "127.0.0.1", "fc00::1"))


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]"])
async def test_a_stored_app_cannot_reach_loopback(start, receiver, host):
    rig = start({"url": f"http://{host}:{receiver.port}/"}, stored=True)
    rig.emit()
    await rig.counted(refused=1, pending=0)
    assert "webhook_networks" in rig.deliveries[0]["error"]
    assert not receiver.calls


async def test_a_stored_app_reaches_an_allowed_network(start, receiver):
    rig = start({"url": f"http://localhost:{receiver.port}/"}, stored=True, webhook_networks=["127.0.0.0/8"])
    rig.emit()
    await rig.counted(delivered=1)


async def test_a_stored_app_cannot_borrow_the_open_connection_of_a_trusted_one(start, receiver):
    rig = start(receiver)
    rig.store([receiver], id="2", key="key2")
    rig.emit()
    await rig.counted(delivered=1)
    rig.emit(policy=rig.directory.by_id["2"])
    await rig.service.close(20)
    assert rig.service.counters("2")["refused"] == 1
    assert len(receiver.calls) == 1
