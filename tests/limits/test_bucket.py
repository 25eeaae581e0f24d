from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keepwire.limits.bucket import Bucket


def outcomes(bucket, times):
    state, results = 0.0, []
    for now in times:
        after = bucket.take(state, now)
        results.append(after is not None)
        state = state if after is None else after
    return results


@pytest.mark.parametrize("uptime", [0.0, 1234.567, 1e8 + 0.1])
def test_a_burst_passes_exactly_whatever_the_uptime(uptime):
    assert outcomes(Bucket(20, 40), [uptime] * 50) == [True] * 40 + [False] * 10


def test_the_steady_rate_is_never_refused():
    assert all(outcomes(Bucket(20, 40), [100 + n / 20 for n in range(20_000)]))


def test_a_long_rest_earns_no_more_than_the_burst():
    assert sum(outcomes(Bucket(20, 40), [1] * 40 + [9999] * 100)) == 80


@given(
    st.integers(1, 50), st.integers(1, 20), st.lists(st.sampled_from([0, 0, 0, 1, 3, 20, 200]), min_size=30)
)
def test_it_agrees_with_counting_tokens(per_second, burst, pauses):
    tokens, now, times, expected = Fraction(burst), 500.0, [], []
    for pause in pauses:
        now += pause / 64
        tokens = min(burst, tokens + Fraction(pause, 64) * per_second)
        times.append(now)
        expected.append(tokens >= 1)
        tokens -= expected[-1]
    assert outcomes(Bucket(per_second, burst), times) == expected
