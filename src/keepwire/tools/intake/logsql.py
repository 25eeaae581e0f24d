"""Keeps from VictoriaLogs the queries that its own time limit does not stop, or that escape the time range.

Nothing here parses LogsQL, so where a query could be read in two ways it is refused.
"""

import re

from keepwire.tools.intake.refusals import Refused
from keepwire.tools.intake.routes import Read

_FILTERS = ("extra_filters", "extra_stream_filters")
# An option's name can be quoted and escaped, but this keyword cannot. A comment may follow it.
_OPTIONS = re.compile(r"(?<![a-z0-9_])options\s*+[(#]", re.IGNORECASE)
_HIDES_QUOTES = re.compile(r"[\\'`#\n]")
_QUOTED = re.compile(r'"[^"]*+"')
_MAX_GROUPS = 100


def checked(route: Read, given: list[tuple[str, str]]) -> list[tuple[str, str]]:
    for name, value in given:
        if (name == "query" or name in _FILTERS) and _OPTIONS.search(value):
            raise Refused("bad_query", "options(...) is not allowed")
        # The store adds such a filter to every subquery, its own included, until it runs out of stack.
        if name in _FILTERS and _may_hold_subquery(value):
            raise Refused("bad_query", f"{name} may hold no subquery; put this filter in the query")
    if "fields_limit" not in route.parameters:
        return given
    # The store fills every step of every group with zeros, whatever memory that takes.
    asked = dict(given).get("fields_limit", "")
    groups = int(asked) if re.fullmatch(r"[1-9][0-9]{0,8}", asked) else _MAX_GROUPS
    others = [(name, value) for name, value in given if name != "fields_limit"]
    return [*others, ("fields_limit", str(min(groups, _MAX_GROUPS)))]


def _may_hold_subquery(text: str) -> bool:
    """A subquery has a pipe inside brackets."""
    if not _HIDES_QUOTES.search(text):
        text = _QUOTED.sub("", text)
    return "|" in text.partition("(")[2]
