"""RFC 6455 conformance, by the Autobahn suite. It is installed in .tools/ on first use."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.services import ROOT, unavailable

TOOL = ROOT / ".tools" / "autobahn"
# Group 9 measures speed with huge messages.
CASES = ["1.*", "2.*", "3.*", "4.*", "5.*", "6.*", "7.*", "10.*"]
# Groups 12 and 13 test compression with 1,000 messages a case. These send 256 bytes, with each kind of offer.
CASES += [f"13.{offer}.3" for offer in range(1, 8)]
# These offer only a small window for the server, which we decline.
DECLINED = {"13.3.3", "13.5.3"}
# These want bad UTF-8 refused before its message ends. The RFC allows waiting, as we do.
NOT_STRICT = {"6.4.1", "6.4.2", "6.4.3", "6.4.4"}


def find_python2():
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for python in [*pyenv.glob("versions/2.7*/bin/python"), shutil.which("python2.7")]:
        if python and subprocess.run([python, "-c", "import pip"], capture_output=True).returncode == 0:
            return python
    return unavailable("the Autobahn suite needs Python 2.7 with pip, on PATH or in pyenv")


@pytest.fixture
def wstest():
    python = find_python2()
    if not TOOL.exists():
        partial, requirements = (
            TOOL.with_suffix(".new"),
            Path(__file__).with_name("autobahn-requirements.txt"),
        )
        shutil.rmtree(partial, ignore_errors=True)
        install = ["install", "--quiet", "--prefer-binary", "--no-deps", "--target", partial]
        subprocess.run([python, "-m", "pip", *install, "--requirement", requirements], check=True)
        partial.rename(TOOL)
    start = f"import site; site.addsitedir({str(TOOL)!r}); from autobahntestsuite.wstest import run; run()"
    return [python, "-c", start]


@pytest.fixture
def echo_port():
    with subprocess.Popen([sys.executable, "-m", "tests.net.echo"], cwd=ROOT, stdout=subprocess.PIPE) as echo:
        try:
            yield int(echo.stdout.readline())
        finally:
            echo.kill()


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_the_autobahn_suite_passes(wstest, echo_port, tmp_path):
    server = {"agent": "keepwire", "url": f"ws://127.0.0.1:{echo_port}"}
    spec = {"outdir": "report", "servers": [server], "cases": CASES, "exclude-cases": []}
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    subprocess.run([*wstest, "--mode", "fuzzingclient", "--spec", "spec.json"], cwd=tmp_path, check=True)

    results = json.loads((tmp_path / "report" / "index.json").read_text())["keepwire"]
    outcomes = {case: {result["behavior"], result["behaviorClose"]} for case, result in results.items()}
    assert len(outcomes) == 254
    exceptions = {case: outcome for case, outcome in outcomes.items() if outcome - {"OK", "INFORMATIONAL"}}
    declined = {case: {"UNIMPLEMENTED", "OK"} for case in DECLINED}
    assert exceptions == {case: {"NON-STRICT", "OK"} for case in NOT_STRICT} | declined
