import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keepwire.protocol.patterns import matches, origin_allowed


@settings(max_examples=500)
@given(st.text("ab*", max_size=6), st.text("ab", max_size=8))
def test_patterns_agree_with_a_regular_expression(pattern, text):
    assert matches(pattern, text) == bool(re.fullmatch(pattern.replace("*", ".*"), text))


def test_a_pattern_of_many_stars_does_not_backtrack():
    assert not matches("*a" * 100 + "*b*", "a" * 200)


@pytest.mark.parametrize(
    ("pattern", "origin", "allowed"),
    [
        ("example.com", "https://example.com", True),
        ("example.com", "http://EXAMPLE.com:8080", True),
        ("example.com", "https://example.com.evil.test", False),
        ("example.com", "null", False),
        ("*.example.com", "https://app.example.com", True),
        ("*.example.com", "https://example.com", True),
        ("*.example.com", "https://notexample.com", False),
        ("https://example.com/", "https://example.com", True),
        ("https://example.com", "http://example.com", False),
        ("localhost:3000", "http://localhost:3000", True),
        ("localhost:3000", "http://localhost:3001", False),
        ("[::1]", "http://[::1]:3000", True),
        ("*", "https://anything.test", True),
    ],
)
def test_origins(pattern, origin, allowed):
    assert origin_allowed([pattern], origin) is allowed
