import pytest

from tests.support.postgres import database_url, postgres  # noqa: F401
from tests.tenants.conftest import keepwire  # noqa: F401


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write
