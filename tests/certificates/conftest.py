from contextlib import ExitStack

import pytest

from tests.support.pebble import Pebble


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def start_pebble(tmp_path):
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(Pebble(tmp_path, **options)).start()
