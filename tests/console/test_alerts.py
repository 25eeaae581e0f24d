import subprocess

import pytest

from tests.support.services import ROOT, require


@pytest.mark.parametrize(
    "arguments",
    ["check rules alerts.yml", "test rules alerts.test.yml", "check config --syntax-only prometheus.yml"],
)
def test_promtool_accepts_what_we_ship(arguments):
    command = [require("promtool"), *arguments.split()]
    result = subprocess.run(command, cwd=ROOT / "deploy/prometheus", capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
