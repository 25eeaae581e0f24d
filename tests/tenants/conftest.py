import json
import os
from contextlib import ExitStack, closing

import pytest
from typer.testing import CliRunner

from keepwire.settings.server import Settings
from keepwire.tenants.registry import Registry
from tests.support.postgres import database_url, postgres  # noqa: F401


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def database(request):
    """The `database` setting, for tests that must hold on both stores."""
    return request.getfixturevalue("database_url") if request.param == "postgresql" else None


@pytest.fixture
def open_registry(tmp_path):
    with ExitStack() as stack:

        def open_registry(folder="data", **settings):
            return stack.enter_context(closing(Registry(Settings(data_dir=tmp_path / folder, **settings))))

        yield open_registry


@pytest.fixture
def registry(open_registry, database):
    return open_registry(database=database)


class Commands:
    """Runs `keepwire` in this process, on a data folder of the test's own."""

    def __init__(self, data_dir):
        self.data_dir = data_dir

    def run(self, *args, status=0, input=None):
        from keepwire.cli import app

        result = CliRunner().invoke(
            app, [*map(str, args), "--data-dir", str(self.data_dir)], input, catch_exceptions=False
        )
        assert result.exit_code == status, result.output
        return result

    def __call__(self, *args, **options):
        return self.run(*args, **options).output

    def json(self, *args, **options):
        return json.loads(self.run(*args, "--json", **options).stdout)

    def fails(self, *args, **options):
        """The error, on one line."""
        return " ".join(self.run(*args, status=1, **options).stderr.split())


@pytest.fixture
def keepwire(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("KEEPWIRE_")]:
        monkeypatch.delenv(name)
    return Commands(tmp_path / "data")
