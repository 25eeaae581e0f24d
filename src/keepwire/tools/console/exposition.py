"""Prometheus's text format. prometheus_client would take 4 MB, and seconds over the series of 10,000 apps."""

import re
from collections.abc import Iterable

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
Series = Iterable[tuple[str, float]]  # Labels, as they stand between the braces, and the value.

_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})


class Exposition:
    """Takes series in any order, and groups them by family."""

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self._families: dict[str, list[str]] = {}

    def gauge(self, name: str, meaning: str, value: float, /, **labels: str) -> None:
        self.add("gauge", name, meaning, value, labels)

    def count(self, name: str, meaning: str, value: float, /, **labels: str) -> None:
        self.add("counter", f"{name.removesuffix('_total')}_total", meaning, value, labels)

    def add(
        self, kind: str, name: str, meaning: str, value: float, labels: dict[str, str], part: str = ""
    ) -> None:
        """`part` is a histogram's, such as "_sum"."""
        name = f"keepwire_{self._prefix}{re.sub(r'[^a-zA-Z0-9_]', '_', name)}"
        lines = self._families.setdefault(name, [_heading(name, meaning, kind)])
        pairs = ",".join(label(*pair) for pair in sorted(labels.items()))
        lines.append(f"{name}{part}{pairs and f'{{{pairs}}}'} {float(value)}\n")

    def text(self) -> str:
        return "".join(map("".join, self._families.values()))


def family(name: str, meaning: str, series: Series) -> str:
    """The quick way, for one that has many series."""
    name, kind = f"keepwire_{name}", "counter" if name.endswith("_total") else "gauge"
    lines = "".join([f"{name}{{{labels}}} {float(value) if value else '0.0'}\n" for labels, value in series])
    return lines and _heading(name, meaning, kind) + lines


def label(name: str, value: str) -> str:
    return f'{name}="{value.translate(_ESCAPES)}"'


def _heading(name: str, meaning: str, kind: str) -> str:
    return f"# HELP {name} {meaning}\n# TYPE {name} {kind}\n"
