import fcntl

import pytest

from keepwire.tenants.locks import locked


def test_the_lock_and_an_earlier_releases_flock_exclude_each_other(tmp_path):
    (path := tmp_path / "store.lock").touch()
    with path.open("rb") as earlier:
        for _ in range(2):  # The second round fails if releasing replaces the file.
            with locked(path), pytest.raises(BlockingIOError):
                fcntl.flock(earlier, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(earlier, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(TimeoutError, match="another process has held"), locked(path, 0.05):
            pass
