"""Each compiled function against its Python twin, and against an independent judge where there is one."""

import hmac
import random
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from websockets.frames import Frame, Opcode

from fuzz.targets import TARGETS
from keepwire import speedups
from keepwire.speedups import twins
from tests.support.sanitizers import run_sanitized

agree, SEEDS = TARGETS["speedups"]
both = pytest.mark.parametrize("kind", [speedups, twins], ids=["compiled", "twin"])


def test_the_compiled_ones_are_in_use():
    assert speedups.is_compiled
    assert speedups.parse_publish is not twins.parse_publish


def test_each_seed_takes_a_short_way():
    for seed in SEEDS:
        assert (
            speedups.parse_publish(seed, b"/ws")
            or speedups.parse_get(seed)
            or speedups.parse_text_frame(seed)
        )


@pytest.mark.parametrize("seed", SEEDS)
def test_they_agree_on_every_cut_and_on_changed_bytes(seed):
    for at in range(len(seed) + 1):
        agree(seed[:at])
        agree(seed[:at] + seed[at + 1 :])
        for byte in b"\0\t\n\r :&/0aA_\x7f\x80\xfe\xff":
            agree(seed[:at] + bytes([byte]) + seed[at + 1 :])
            agree(seed[:at] + bytes([byte]) + seed[at:])


def test_they_agree_on_spliced_seeds():
    chance = random.Random(1)
    for _ in range(20_000):
        data, other = chance.choices(SEEDS, k=2)
        (start, end), (low, high) = (sorted(chance.choices(range(len(each)), k=2)) for each in (data, other))
        agree(
            data[:start]
            + other[low:high] * chance.choice((1, 1, 2, 50))
            + data[chance.choice((start, end)) :]
        )


@given(st.sampled_from(SEEDS), st.integers(0, 250), st.integers(0, 9), st.binary())
def test_they_agree_on_anything(seed, at, cut, other):
    agree(other)
    agree(seed[:at] + other + seed[at + cut :])


@both
@given(st.text(max_size=100), st.binary(max_size=300), st.integers(0, 63))
def test_only_the_right_signature_passes(kind, secret, text, at):
    right = hmac.digest(secret.encode(), text, "sha256").hex().encode()
    assert kind.is_hmac(secret, text, right)
    for wrong in (right[:at], right + b"0", right[:at] + bytes([right[at] ^ 1]) + right[at + 1 :]):
        assert not kind.is_hmac(secret, text, wrong)


@both
@pytest.mark.parametrize("size", [0, 1, 125, 126, 127, 65535, 65536])
def test_frames_are_those_of_the_websockets_library(kind, size):
    frame = Frame(Opcode.TEXT, random.randbytes(size))
    assert kind.text_frame(frame.data) == frame.serialize(mask=False)
    assert kind.parse_text_frame(frame.serialize(mask=True)) == (frame.data if size < 65536 else None)


def test_wrong_arguments_are_refused_and_results_hold_no_spare_references():
    for name, *arguments in (("parse_get", "a"), ("parse_publish", b""), ("is_hmac", b"", b"", b"")):
        with pytest.raises(TypeError):
            getattr(speedups, name)(*arguments)
    ours, theirs = (
        [
            sys.getrefcount(each)
            for each in (*kind.parse_publish(SEEDS[1], b"/ws")[:7], *kind.parse_get(SEEDS[2]))
        ]
        for kind in (speedups, twins)
    )
    assert ours == theirs


@pytest.mark.slow
def test_the_cases_above_pass_under_the_address_and_undefined_behaviour_sanitizers(tmp_path):
    arguments = [__file__, "-qs", "--noconftest", "-m", "not slow"]
    run_sanitized(
        "keepwire.speedups._compiled", tmp_path, f"import pytest; sys.exit(pytest.main({arguments!r}))"
    )
