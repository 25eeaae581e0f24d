"""On a full disk a change takes effect or is reported as failed, and with room again everything goes on."""

import asyncio
import errno
import os

import pytest

from keepwire.tenants.errors import StoreDown
from keepwire.tenants.roster import read_roster, roster_path
from tests.console.support import client_of, ok, refusal
from tests.support.api import App
from tests.support.server import ADMIN_TOKEN
from tests.support.small_disk import OnASmallDisk
from tests.support.waiting import eventually

SHOP = App("7", "shop-key", "shop-secret")


@pytest.fixture
def small(database):
    with (
        OnASmallDisk({"database": database}) as server,
        client_of(server.console_address, ADMIN_TOKEN) as api,
    ):
        ok(api.post("apps", json=SHOP.config()))
        yield server, api
        assert "Traceback" not in server.logs


async def becomes(server, app, status):
    async def check():
        return (await server.api(app).request("GET", "channels")).status == status

    await eventually(check)


@pytest.mark.slow
async def test_what_is_answered_with_success_takes_effect(small, database):
    server, api = small
    await becomes(server, SHOP, 200)
    with server.full():
        rotated = api.post("apps/7/rotate", json={"overlap": 0})
        if rotated.is_success or database:  # SQLite needs room of its own, unless its log has some to reuse.
            await becomes(server, App("7", SHOP.key, ok(rotated)["secret"]), 200)
            await becomes(server, SHOP, 401)
        else:
            assert refusal(rotated) == (503, "store_down")
            assert ok(api.get("apps/7"))["secret"] == SHOP.secret


@pytest.mark.slow
async def test_a_change_that_finds_no_room_fails_whole_and_all_goes_on_afterwards(small):
    server, api = small
    await becomes(server, SHOP, 200)
    (server.data_dir / "run/roster.next").unlink()
    with server.full():
        assert refusal(api.patch("apps/7", json={"enabled": False})) == (503, "store_down")
        refused = await asyncio.to_thread(server.run, "apps", "rotate", "7", "--overlap", "0")
        assert refused.returncode == 1 and "nothing was changed" in refused.stderr, refused.stderr
        stored = ok(api.get("apps/7"))
        assert stored["enabled"] and stored["secret"] == SHOP.secret
        await server.api(SHOP).publish("a")
        await eventually(lambda: "usage could not be saved" in server.logs)
        await eventually(lambda: "cannot record the charts" in server.logs)
        assert "keepwire_worker_up" in server.console_get("/metrics")

    await eventually(lambda: [day["amounts"]["messages"] for day in ok(api.get("usage?app=7"))] == [1])
    await eventually(lambda: ok(api.get("charts"))["connections"][-1] is not None)
    assert (await asyncio.to_thread(server.run, "apps", "disable", "7")).returncode == 0
    await becomes(server, SHOP, 403)
    assert server.stats()["console"]["store_error"] is None


def test_a_commit_that_fails_leaves_the_roster_as_it_was(registry, monkeypatch):
    registry.create_app(SHOP.config(), actor="test")

    def no_room(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(registry.store._engine.dialect, "do_commit", no_room)
    with pytest.raises(StoreDown, match="No space"):
        registry.delete_app("7", actor="test")
    assert list(read_roster(roster_path(registry.settings)).apps) == ["7"]
