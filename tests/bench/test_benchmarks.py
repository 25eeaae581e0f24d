"""The benchmarks run to their end at a tiny size, where their figures and exit status mean nothing."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.shapes.table import AGAINST_EARLIER
from tests.support.server import KEEPWIRE

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(300),
    pytest.mark.skipif(
        sys.platform != "linux" or not {0, 1} <= os.sched_getaffinity(0), reason="needs cores 0 and 1"
    ),
]


def benchmark(name, arguments, *more):
    command = [sys.executable, "-m", f"benchmarks.{name}", *arguments.split(), *more]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert re.fullmatch(r"(targets missed: \d+\n)?", result.stderr), result.stderr
    return result.stdout


def test_every_shape_gives_its_figures():
    tiny = "--servers keepwire,earlier --tls --scale 0.01 --seconds 0.2 --rounds 1 --earlier"
    output = benchmark("shapes", tiny, KEEPWIRE)
    assert "failed this shape" not in output
    judged = re.findall(r"keepwire / earlier .* at (least|most) 1 ", output)
    assert len(judged) == sum(len(targets) for _, targets in AGAINST_EARLIER.values())


def test_many_channels_are_checked_after_an_upgrade():
    output = benchmark(
        "upgrade", "--upgrades 0 --smaller-upgrades 0 --channels 1100 --channel-upgrades 1 --rate 260"
    )
    assert len(re.findall(r"channels that still deliver +55 ", output)) == 2
    assert re.search(r"channels whose numbering goes on +55 ", output)
