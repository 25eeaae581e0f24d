import pytest

from keepwire.webhooks import journal, sender, service
from tests.webhooks.receiver import listen, receiver  # noqa: F401
from tests.webhooks.rig import Clock, Rig


@pytest.fixture
async def start(tmp_path, monkeypatch, listen):  # noqa: F811
    """`start(hook, ...)` gives a Rig. A hook is a Receiver, or a webhook's settings."""
    clock, rigs = Clock(), []
    for module in (journal, sender, service):
        monkeypatch.setattr(module, "monotonic", clock)

    def start(*hooks, stored=False, limits=None, **settings):
        rigs.append(Rig(tmp_path, clock, hooks, stored, limits or {}, settings))
        return rigs[-1]

    yield start
    for rig in rigs:
        await rig.close()
