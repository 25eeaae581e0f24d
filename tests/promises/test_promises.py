"""What was written against a release keeps working, and what it stored still opens."""

import json
import re
from contextlib import closing

import pytest

from keepwire.settings.server import Settings
from keepwire.tenants.registry import Registry
from tests.promises import stored, surface


def test_no_released_command_flag_setting_route_or_library_name_is_gone():
    released = surface.released()
    assert ("keepwire serve", "--redis") in released
    assert sorted(released - surface.present()) == []


@pytest.mark.slow
@pytest.mark.parametrize("release", sorted(stored.FOLDER.iterdir()), ids=lambda release: release.name)
async def test_a_released_data_folder_is_served_whole(release, tmp_path, serve, connect, receiver):
    stored.unpack(release, tmp_path / "data")
    server = serve(stored.config(receiver) | {"webhook_return_window": 0.1}, folder=tmp_path)

    epoch = re.search(r"'epoch','(\w+)'", (release / "history-0.sql").read_text())[1] + "0"
    if release.name != "0.1.0":  # A later one's copy gets a new epoch, since it may be an old copy.
        epoch = (await server.api(stored.STORED_APP).get("channels/chat/history"))["epoch"]
    client = await connect(server, stored.STORED_APP)
    assert (await client.subscribe("chat", resume={"epoch": epoch, "seq": 0}))["recovered"]
    await server.api(stored.STORED_APP).publish("chat", data="new")
    assert [(each["seq"], each["data"]) for each in await client.take(3)] == list(
        enumerate([*stored.TEXTS, "new"], 1)
    )

    await receiver.wait_for(1)
    assert receiver.summary == [("member_removed", "ann")]

    account = json.loads(server.cli("accounts", "show", "acme", "--json").stdout)
    assert (account["plan"], account["expires"]) == ("small", "2999-01-31")
    with closing(Registry(Settings(data_dir=server.data_dir))) as registry:
        assert str(registry.plan("small").publish_rate) == "100/min"
        assert registry.check_password("acme", stored.PASSWORD)
        assert "plan.create" in [each.action for each in registry.actions()]
