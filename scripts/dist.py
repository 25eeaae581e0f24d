"""Build dist/: the source, a compiled wheel for each Python that is named, and one that runs anywhere.

Usage: dist.py [PYTHON...]. Without names, each supported Python that PATH has. No wheel needs Node or a
compiler to install, and pip chooses the best that fits.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DIST = ROOT / "dist"


def module(*command: object, **variables: str) -> str:
    words = [sys.executable, "-m", *map(str, command)]
    return subprocess.check_output(words, env=os.environ | variables, text=True)


def pythons_on_path() -> list[str]:
    classifiers = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["classifiers"]
    found = []
    for version in (each.split()[-1] for each in classifiers if " Python :: 3." in each):
        python = shutil.which(f"python{version}")
        # A pyenv shim is on PATH even where it refuses to run.
        if python and not subprocess.run([python, "-V"], capture_output=True).returncode:
            found.append(python)
        else:
            print(f"python{version} is not on PATH, so it gets no compiled wheel", file=sys.stderr)
    return found


def build_wheel(source: Path, python: str, **variables: str) -> Path:
    """From the source distribution, so that a file missing from that fails here."""
    with tempfile.TemporaryDirectory() as folder:
        pip = "pip", "--python", python, "--disable-pip-version-check", "--quiet"
        module(*pip, "wheel", "--no-deps", "--no-cache-dir", "--wheel-dir", folder, source, **variables)
        return Path(shutil.move(next(Path(folder).iterdir()), DIST))


def tag_for_other_machines(wheel: Path) -> None:
    """The extension links to the C library alone, so only its oldest usable version must be named."""
    audit = json.loads(module("auditwheel", "show", "--json", wheel))
    if not audit["overall_tag"].startswith(("manylinux", "musllinux")):
        sys.exit(f"{wheel.name} needs libraries that other machines may lack")
    module("wheel", "tags", "--remove", "--platform-tag", audit["overall_tag"], wheel)


def main() -> None:
    shutil.rmtree(DIST, ignore_errors=True)
    module("build", "--sdist", "--no-isolation", "--outdir", DIST, ROOT)
    (source,) = DIST.iterdir()
    build_wheel(source, sys.executable, WITHOUT_C_EXTENSION="1")
    for python in sys.argv[1:] or pythons_on_path():
        wheel = build_wheel(source, python, REQUIRE_C_EXTENSION="1")
        if sys.platform == "linux":
            tag_for_other_machines(wheel)
    print(*sorted(path.relative_to(ROOT) for path in DIST.iterdir()), sep="\n")


if __name__ == "__main__":
    main()
