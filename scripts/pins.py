"""Print the installed versions of all that keepwire[dev] needs, directly or not, as a constraints file."""

import tomllib
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def main() -> None:
    project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
    declared = project["dependencies"] + [
        line for lines in project["optional-dependencies"].values() for line in lines
    ]
    waiting = [(Requirement(line), "") for line in declared]
    versions, visited = {}, set()
    while waiting:
        wanted, through_extra = waiting.pop()
        name = canonicalize_name(wanted.name)
        if name == "keepwire" or (wanted.marker and not wanted.marker.evaluate({"extra": through_extra})):
            continue
        installed = distribution(name)
        versions[name] = installed.version
        for extra in {"", *wanted.extras}:
            if (name, extra) not in visited:
                visited.add((name, extra))
                waiting += [(Requirement(line), extra) for line in installed.requires or ()]
    print("# The versions that the tests run with. `make pins` writes this file.")
    for name, version in sorted(versions.items()):
        print(f"{name}=={version}")


if __name__ == "__main__":
    main()
