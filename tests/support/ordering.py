"""A pytest plugin that starts the longest files first, so that no worker ends the run alone with one.

xdist hands out whole files. Left to itself it begins with those that have the most tests, which are quick.
"""

import pytest

# Roughly by wall time. Add a file that takes more than half a minute.
LONGEST = [
    "packaging/test_install.py",
    "intake/test_logs.py",
    "holder/test_kills.py",
    "node/test_upgrade_new_fails.py",
    "holder/test_restart.py",
    "holder/test_cluster.py",
    "tls/test_upgrade.py",
    "node/test_full_disk.py",
    "drills/test_keepwire_passes.py",
    "cluster/test_outages.py",
    "packaging/test_releases.py",
    "node/test_upgrade_old_fails.py",
    "cluster/test_upgrade.py",
    "intake/test_agents.py",
    "promises/test_live_upgrade.py",
    "node/test_scale.py",
    "cluster/test_faults.py",
    "cluster/test_servers.py",
    "cluster/test_dead_nodes.py",
    "node/test_upgrade.py",
    "node/test_keeper.py",
    "console/test_dashboard.py",
    "tenants/test_serving.py",
    "sdks/test_fallbacks.py",
    "sdks/test_starting_points.py",
]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """After the listed files come the others with slow tests. The quick ones fill the gaps at the end."""
    ranks = {config.rootpath / "tests" / name: rank for rank, name in enumerate(LONGEST)}
    if gone := [str(path) for path in ranks if not path.exists()]:
        raise pytest.UsageError(f"{__name__}.LONGEST names files that do not exist: {gone}")
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    if slow:
        items.sort(key=lambda item: ranks.get(item.path, len(ranks) + (item.path not in slow)))
