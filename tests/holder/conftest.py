from contextlib import ExitStack

import pytest

pytest.register_assert_rewrite("tests.node.crowd")

from tests.node.conftest import faults  # noqa: E402, F401
from tests.support.holder import Holder  # noqa: E402
from tests.webhooks.receiver import listen, receiver  # noqa: E402, F401


@pytest.fixture
def held(serve):
    """`held(config, hold_time, **options)` starts a Server that has a `holder`."""
    with ExitStack() as stack:

        def start(config=None, hold_time=120, **options):
            server = serve(config, **{"console": False} | options)
            server.holder = stack.enter_context(Holder(server, hold_time))
            return server

        yield start
