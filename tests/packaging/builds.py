"""Building keepwire from a copy of the checkout, and installing it elsewhere."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from tests.support.services import ROOT, require, unavailable


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, f"{command}:\n{result.stdout[-3000:]}{result.stderr[-3000:]}"
    return result.stdout


def copy_source(folder, version=None):
    """What a commit made now would hold: nothing that git ignores, and so nothing built."""
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split(
        "\0"
    ):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    if version:
        file = folder / "src/keepwire/__init__.py"
        file.write_text(re.sub(r'__version__ = ".*"', f'__version__ = "{version}"', file.read_text()))
    return folder


def build_wheel(folder, version=None):
    """By way of a source distribution, so that a file missing from that fails here."""
    run(sys.executable, "-m", "build", "--no-isolation", copy_source(folder, version))
    return next(folder.glob("dist/*.whl"))


class Environment:
    def __init__(self, folder, python=sys.executable):
        run(python, "-m", "venv", "--without-pip", folder)
        self.folder, self.keepwire = folder, folder / "bin/keepwire"

    def pip_install(self, *arguments, **env):
        pip = [sys.executable, "-m", "pip", "--python", self.folder / "bin/python"]
        run(*pip, "install", *arguments, env=os.environ | env)
        return self

    def install_alone(self, wheel):
        """Borrows the dependencies from the tests' own environment, which saves half a minute."""
        self.pip_install("--no-deps", "--no-index", "--no-compile", "--force-reinstall", wheel)
        return self._borrow_dependencies()

    def install_commit(self, commit):
        """From git's history, with its C extension but without the web bundle, which is slow to build."""
        source, archive = self.folder / "source", self.folder / "source.tar"
        if subprocess.run(["git", "archive", "--output", archive, commit], cwd=ROOT).returncode:
            unavailable(f"this checkout lacks commit {commit}; try `git fetch --unshallow`")
        source.mkdir()
        run("tar", "--extract", "--file", archive, "--directory", source)
        build = [sys.executable, "setup.py", "build_ext", "--inplace"]
        run(*build, cwd=source, env=os.environ | {"REQUIRE_C_EXTENSION": "1"})
        (source / "src/keepwire").rename(self._site_packages / "keepwire")
        self.keepwire.write_text(f"#!{self.folder}/bin/python\nfrom keepwire.cli import main\nmain()\n")
        self.keepwire.chmod(0o755)
        return self._borrow_dependencies()

    @property
    def _site_packages(self):
        return next(self.folder.glob("lib/*/site-packages"))

    def _borrow_dependencies(self):
        (self._site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
        return self


def find_python(version):
    """On PATH or from pyenv; failing those, from conda-forge."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    own = ROOT / f".tools/python{version}/bin/python"
    for python in [shutil.which(f"python{version}"), *pyenv.glob(f"versions/{version}.*/bin/python"), own]:
        # A pyenv shim is on PATH even where it refuses to run.
        if (
            python
            and Path(python).exists()
            and not subprocess.run([python, "-V"], capture_output=True).returncode
        ):
            return python
    if not shutil.which("micromamba"):
        unavailable(f"Python {version} is not installed, nor micromamba, which could install it")
    run(require("micromamba"), "create", "-y", "-p", own.parents[1], "-c", "conda-forge", f"python={version}")
    return own
