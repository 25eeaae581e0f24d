import pytest

pytest.register_assert_rewrite("tests.node.crowd")

from tests.webhooks.receiver import listen, receiver  # noqa: E402, F401
