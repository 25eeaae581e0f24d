import pytest

from keepwire.tools.bench.api import Answer
from keepwire.tools.bench.drills.limiter import Attempt, fewest_before_a_refusal, most_in_a_window
from keepwire.tools.bench.drills.monitor import keeps_rising, quarters
from keepwire.tools.bench.drills.verdict import Verdict


def attempt(sent, status=200, took=0.001):
    return Attempt(sent, sent + took, Answer(status, b"", {}))


def test_requests_on_both_sides_of_a_windows_edge_are_counted_together():
    assert most_in_a_window([attempt(at) for at in (0, 0.9, 0.95, 1.05, 1.1, 2.5)], 1) == 4


def test_a_slow_answer_is_no_evidence_of_too_many():
    assert most_in_a_window([attempt(0), attempt(0.1), attempt(0.2, took=1)], 1) == 2


def test_a_request_that_may_have_counted_is_no_evidence_of_too_few():
    refusal = attempt(2, status=429)
    assert fewest_before_a_refusal([attempt(0), attempt(1.5), refusal], 1) == 1
    assert fewest_before_a_refusal([attempt(0, took=1.5), attempt(1.5, status=0), refusal], 1) == 2


def test_a_refusal_that_earlier_traffic_may_have_caused_is_not_judged():
    assert fewest_before_a_refusal([attempt(0), attempt(0.5, status=429)], 1) is None


@pytest.mark.parametrize(
    ("values", "leaks"),
    [
        pytest.param(list(range(100, 140)), True, id="a steady rise"),
        pytest.param([100 + n + 30 * (n % 5) for n in range(40)], True, id="a rising sawtooth"),
        pytest.param([100 + 30 * (n % 5) for n in range(40)], False, id="a level sawtooth"),
        pytest.param([100] * 20 + [200] * 20, False, id="one step"),
        pytest.param([200 - 100 / 1.2**n for n in range(40)], False, id="levelling off"),
        pytest.param([100 + n / 10 for n in range(40)], False, id="too little to tell"),
    ],
)
def test_only_a_rise_that_goes_on_is_a_leak(values, leaks):
    assert keeps_rising(quarters(values), slack=16) == leaks


def test_a_servers_words_cannot_steer_the_terminal():
    lines = []
    Verdict(lines.append).check(False, "slow\x1b[2J\ndown")
    assert lines == ["FAULT  slow [2J down"]
