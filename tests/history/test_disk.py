import os

from keepwire.system.sqlite import Disk


async def test_the_disks_thread_does_not_give_way_to_a_busy_loop(tmp_path):
    """Each tenant's commits would then wait behind any other's load, on a server with one core."""

    def standing(_db=None):
        return os.sched_getscheduler(0), os.nice(0)

    disk = Disk(tmp_path / "file.db", [])
    try:
        assert await disk.run(standing) == standing()
    finally:
        disk.close()
