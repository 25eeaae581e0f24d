import pytest

from keepwire.webhooks import journal, sender, service
from tests.webhooks.receiver import Receiver
from tests.webhooks.rig import Clock, Rig


@pytest.fixture
async def listen():
    """`await listen()` gives another Receiver."""
    receivers = []

    async def listen(**options):
        receivers.append(await Receiver().start(**options))
        return receivers[-1]

    yield listen
    for receiver in receivers:
        await receiver.close()


@pytest.fixture
async def receiver(listen):
    return await listen()


@pytest.fixture
async def start(tmp_path, monkeypatch, listen):
    """`start(hook, ...)` gives a Rig. A hook is a Receiver, or a webhook's settings."""
    clock, rigs = Clock(), []
    for module in (journal, sender, service):
        monkeypatch.setattr(module, "monotonic", clock)

    def start(*hooks, stored=False, **settings):
        rigs.append(Rig(tmp_path, clock, hooks, stored, settings))
        return rigs[-1]

    yield start
    for rig in rigs:
        await rig.close()
