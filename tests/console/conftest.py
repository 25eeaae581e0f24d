import pytest

from tests.console.support import Console


@pytest.fixture
def console(tmp_path):
    with Console(tmp_path) as console:
        yield console


@pytest.fixture
def operator(console):
    return console.operator
