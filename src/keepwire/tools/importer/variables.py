"""Variables as .env files spell them."""

import io
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from dotenv.parser import parse_stream

from keepwire.tools.importer.options import GIVEN_TWICE, REFERENCE, Unreadable

# Laravel and Soketi read their own file. Sockudo reads none, and the output of `env` has no comments.
_THROUGH_DOCKER = re.compile(r"^(PATH=/|SOCKUDO_)", re.M)
_HASH = "has a # without quotes, and was read {}; put it in single quotes as it should be"
_CUT = _HASH.format("up to the #, as Laravel and Node do and Docker does not")
_WHOLE = _HASH.format("whole, as Docker does and Laravel and Node do not")


@dataclass
class Variables:
    values: dict[str, str] = field(default_factory=dict)
    doubts: dict[str, str] = field(default_factory=dict)  # Why a value may not be what the server saw.

    def set(self, name: str, value: str, doubt: str | None = None) -> None:
        self.values[name] = value
        self.doubts.pop(name, None)
        if doubt:
            self.doubts[name] = doubt

    def update(self, other: "Variables") -> None:
        for name, value in other.values.items():
            self.set(name, value, other.doubts.get(name))

    def add_source(self, other: "Variables") -> None:
        """Unlike the layers of one set-up, separate sources are not meant to overrule each other."""
        differing = [
            name for name, value in other.values.items() if self.values.get(name) not in (None, value)
        ]
        self.update(other)
        self.doubts |= dict.fromkeys(differing, GIVEN_TWICE)

    def doubt_behind(self, text: str) -> str | None:
        """The doubt about a variable to which the text refers."""
        names = (name for name in re.findall(r"\$\{?(\w+)", text) if name in self.doubts)
        return next((f"comes from {name}, which {self.doubts[name]}" for name in names), None)

    def read(self, path: Path, text: str, environ: Mapping[str, str], *, by_docker: bool = False) -> None:
        by_docker = by_docker or ("APP_KEY=base64:" not in text and bool(_THROUGH_DOCKER.search(text)))
        for name, value, (line, number), failed in parse_stream(io.StringIO(text)):
            if failed:
                number += line[: len(line) - len(line.lstrip())].count("\n")
                raise Unreadable(f"{path}: line {number} is not NAME=value; is a quote left open?")
            if not name or value is None:
                continue
            opening, doubt = line.partition("=")[2].lstrip()[:1], None
            if opening not in "'\"" and "#" in value:
                value, doubt = (value, _WHOLE) if by_docker else (value.partition("#")[0], _CUT)
            if opening != "'":
                doubt = doubt or self.doubt_behind(value)
                value = expand(value, {**environ, **self.values})
            self.set(name, value, doubt)


def expand(text: str, variables: Mapping[str, str]) -> str:
    """A reference that nothing defines stays as it is, to be reported if the value is needed."""

    def value(match: re.Match[str]) -> str:
        name, default = match.groups()
        return variables.get(name, match[0]) if default is None else variables.get(name) or default

    return REFERENCE.sub(value, text)
