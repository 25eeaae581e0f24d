"""A released intake hands its series to the working tree's and takes them back, and its agents go on."""

from contextlib import suppress
from functools import partial

import pytest

from tests.intake.formats import PATHS, many
from tests.intake.rig import IntakeServer
from tests.intake.stores import MockStore
from tests.promises.test_live_upgrade import WORKING_TREE, release  # noqa: F401
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


def is_served_by(app, folder):
    """The old intake answers on the control socket until it has left."""
    with suppress(OSError):
        return ("active_streams" in app.report()) == (folder == WORKING_TREE)
    return False


def test_known_series_and_counts_pass_through_an_upgrade_and_a_rollback(release, tmp_path):  # noqa: F811
    current = tmp_path / "current"
    current.symlink_to(release)
    with MockStore() as store:
        urls = dict.fromkeys(("metrics_url", "metrics_read_url", "logs_url", "traces_url"), store.url)
        intake, apps = urls | {"metrics_cluster": True}, {"full": {"max_series": 3}, "any": {}}
        with IntakeServer(intake, apps, console=False, command=[current / "bin/keepwire"]) as server:
            app = server["full"]
            assert app.left_out(many("up", 3)) is None
            for folder in (WORKING_TREE, release):
                current.unlink()
                current.symlink_to(folder)
                server.upgrade()
                wait_until(partial(is_served_by, app, folder))
                assert app.left_out(many("new", 2), many("up", 3)) == "max_series=2"
                assert [server["any"].send(path, "up").status for path in PATHS] == [
                    each.success for each in PATHS
                ]
            assert app.report()["taken"] == {"samples": 9}
            assert "could not be read" not in server.logs
        assert not store.faults
