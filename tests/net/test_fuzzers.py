import importlib.util
import os
import subprocess
import sys

import pytest

from fuzz.targets import TARGETS
from tests.support.services import ROOT, unavailable

RUNS = 10_000


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_a_short_seeded_run_of_the_fuzzer_finds_nothing(target, tmp_path):
    if importlib.util.find_spec("atheris") is None:
        unavailable("atheris is not installed")
    options = [f"-runs={RUNS}", "-seed=1", "-max_len=300", f"-artifact_prefix={tmp_path}/"]
    command, env = [sys.executable, "-m", "fuzz", target, *options], os.environ | {"TMPDIR": str(tmp_path)}
    run = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, errors="replace")
    assert run.returncode == 0 and f"Done {RUNS} runs" in run.stderr, run.stdout[-3000:] + run.stderr[-2000:]
