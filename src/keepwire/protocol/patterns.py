"""Patterns with `*`, as channel rules, webhook filters and origin lists use them."""

from collections.abc import Iterable


def matches(pattern: str, text: str) -> bool:
    """Tenants write patterns, so this takes linear time where a regular expression could backtrack."""
    first, star, rest = pattern.partition("*")
    if not rest:
        return text.startswith(first) if star else text == first
    *middle, last = rest.split("*")
    at, end = len(first), len(text) - len(last)
    if at > end or not text.startswith(first) or not text.endswith(last):
        return False
    for part in middle:
        at = text.find(part, at, end)
        if at < 0:
            return False
        at += len(part)
    return True


def origin_allowed(patterns: Iterable[str], origin: str) -> bool:
    """A pattern is `host`, `host:port` or `scheme://host[:port]`. `*.example.com` covers example.com too."""
    origin = origin.lower()
    authority = origin.partition("://")[2]
    host = authority if authority.endswith("]") else authority.rsplit(":", 1)[0]
    for pattern in patterns:
        pattern = pattern.lower().rstrip("/")
        forms = (origin,) if "://" in pattern else (authority, host)
        if any(matches(p, form) for p in (pattern, pattern.replace("*.", "", 1)) for form in forms):
            return True
    return False
