"""Drop rules. Tenants write them, so they run in RE2, in time linear in the name.

No app keeps its rules compiled: RE2's own cache holds the latest, which bounds their memory for all apps.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import re2  # type: ignore[import-untyped]

from keepwire.settings.intake import READY_RULES

_OPTIONS = re2.Options()
_OPTIONS.log_errors, _OPTIONS.never_capture, _OPTIONS.max_mem = False, True, 256 * 1024


def dropped(rules: tuple[str, ...], metrics: Iterable[str]) -> set[str]:
    """It may take long, so call it in a thread."""
    names = {metric: metric.encode() for metric in metrics}
    patterns = filter(None, map(_compiled, rules)) if names else ()
    return {metric for pattern in patterns for metric, name in names.items() if pattern.fullmatch(name)}


def unusable(rules: tuple[str, ...]) -> list[str]:
    return [rule for rule in rules if _compiled(rule) is None]


def _compiled(rule: str) -> Any:
    with suppress(re2.error):
        return re2.compile(READY_RULES.get(rule, rule).encode(), _OPTIONS)
    return None
