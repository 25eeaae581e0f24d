"""Runs code against a C extension that has been built with ASan and UBSan."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import keepwire
from tests.support.services import require

ROOT = Path(__file__).parents[2]


def run_sanitized(module, folder, code):
    gcc, source = require("gcc"), Path(keepwire.__file__).parents[1] / f"{module.replace('.', '/')}.c"
    flags = "-shared -fPIC -g -O1 -Wall -Werror -fsanitize=address,undefined -fno-sanitize-recover=all"
    built = str(folder / f"{source.stem}.so")
    subprocess.run(
        [gcc, *flags.split(), "-I", sysconfig.get_path("include"), source, "-o", built], check=True
    )
    script = f"""
import sys, importlib.util
spec = importlib.util.spec_from_file_location({module!r}, {built!r})
sys.modules[{module!r}] = importlib.util.module_from_spec(spec)
{code}
"""
    env = {
        "LD_PRELOAD": subprocess.check_output([gcc, "-print-file-name=libasan.so"], text=True).strip(),
        "ASAN_OPTIONS": "detect_leaks=0",  # The interpreter leaks by design; the cases count references.
        "PYTHONMALLOC": "malloc",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    run = subprocess.run([sys.executable, "-c", script], env=os.environ | env, cwd=ROOT, capture_output=True)
    assert run.returncode == 0, (run.stdout + run.stderr).decode(errors="replace")[-5000:]
