"""Slips in what people type: each is mended where its meaning is plain, and refused where it would do harm.

This comes before the settings' own validation, which must go on accepting all that a release has stored. For
the same reason, a value that the entry already holds passes as it is.
"""

import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import contextmanager
from datetime import date
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import idna
from pydantic import ValidationError

from keepwire.limits.rate import Rate
from keepwire.protocol.names import MAX_NAME, USER_CHANNEL, is_channel
from keepwire.settings.errors import explain
from keepwire.settings.section import Section
from keepwire.settings.tenancy import Account, App, ChannelRule, Plan, Webhook
from keepwire.tenants.errors import Invalid

Mender = Callable[[Any, list[Any]], Any]  # Given a value, and what the entry has stored in that place.

_MOST_DIGITS = 20
# A change holds the store's lock, so what no entry could hold is refused before it is worked on.
_DEEPEST, _MOST_VALUES, _MOST_ENTRIES, _LONGEST_TEXT = 8, 10_000, 100, 64 * 1024
_MOST_PROBLEMS = 20
_THOUSANDS = re.compile(r"(?<![\d.,])\d{1,3}(?:([, '_\xa0\u202f])\d{3})(?:\1\d{3})*(?![\d,])")
_UNITS = {
    re.compile(rf"(?<![a-z])(?:{spellings})$", re.IGNORECASE): unit
    for unit, spellings in {
        "ms": "milliseconds?",
        "s": "secs?|seconds?",
        "min": "mins|minutes?",
        "h": "hrs?|hours?",
        "d": "days?",
        "B": "bytes?",
        "KB": "kilobytes?",
        "MB": "megabytes?",
        "GB": "gigabytes?",
    }.items()
}
_ORIGIN = re.compile(
    r"(?:(?P<scheme>[a-z*][a-z0-9+.*-]*)://)?(?P<host>\[[0-9a-f:.]+\]|[^/:?#@\[\]]+?)\.?"
    r"(?::(?P<port>[0-9*]{1,5}))?(?P<path>(?:/(?!/)|[?#]).*)?",
    re.IGNORECASE,
)
_HOST = re.compile(r"\[.*\]|[\w*-]{1,253}(?:\.[\w*-]{1,253}){0,15}")
_DEFAULT_PORTS = {"80": "http", "443": "https"}
_PAGE_SCHEMES = {"ws": "http", "wss": "https"}  # An origin is the page's, and not the socket's.


def mend(model: type[Section], values: Mapping[str, Any], *stored: Mapping[str, Any]) -> dict[str, Any]:
    """Raises Invalid."""
    if len(values) > _MOST_ENTRIES:
        raise Invalid(("", "has more settings than there are"))
    mended, problems = dict(values), list[tuple[str, str]]()
    for name, value in values.items():
        held = [each[name] for each in stored if name in each]
        with _at(name if name.isprintable() else ascii(name), problems):
            _check_plain(name)
            if name in model.model_fields and value is not None and value not in held:
                _check_plain(value)
                mender = _BY_NAME.get((model, name)) or _BY_TYPE.get(_type_of(model, name))
                mended[name] = mender(value, held) if mender else value
    if problems:
        raise Invalid(*problems)
    return mended


@contextmanager
def _at(place: str, problems: list[tuple[str, str]]) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        problems.append((place, str(error)))
    except Invalid as error:
        problems += [
            (f"{place}.{path}".replace(".[", "[").rstrip("."), text) for path, text in error.problems
        ]


def _type_of(model: type[Section], name: str) -> Any:
    kind = model.model_fields[name].type
    while get_origin(kind) in (Annotated, Union, UnionType):
        kind = get_args(kind)[0]
    return kind


def _check_plain(value: object) -> None:
    """JSON can carry what a database, a float or UTF-8 cannot."""
    level, count = [value], 0
    for _ in range(_DEEPEST):
        if (count := count + len(level)) > _MOST_VALUES:
            raise ValueError("is too large")
        inner: list[object] = []
        for item in level:
            if isinstance(item, str) and len(item) > _LONGEST_TEXT:
                raise ValueError(f"is longer than {_LONGEST_TEXT // 1024} KB")
            if isinstance(item, str) and re.search("[\ud800-\udfff]", item):
                raise ValueError("holds half of a character, such as a cut emoji")
            if isinstance(item, int | float) and not abs(item) < 10**_MOST_DIGITS:
                raise ValueError(f"expected a number of at most {_MOST_DIGITS} digits")
            if isinstance(item, dict | list | tuple):
                inner += [*item, *item.values()] if isinstance(item, dict) else item
        level = inner
    if level:
        raise ValueError("is nested too deeply")


def _few(items: Sized) -> None:
    if len(items) > _MOST_ENTRIES:
        raise ValueError(f"expected at most {_MOST_ENTRIES} entries")


# Numbers


def quantity(value: Any, _held: object = ()) -> Any:
    """As in "1,000,000", "7 days", "64 megabytes" and "100 per minute"."""
    if not isinstance(value, str) or len(value) > 1000:
        return value
    text = _THOUSANDS.sub(lambda match: match[0].replace(match[1], ""), value.strip())
    if re.search(rf"\d{{{_MOST_DIGITS + 1}}}", text):
        raise ValueError(f"expected a number of at most {_MOST_DIGITS} digits")
    if weeks := re.fullmatch(r"(\d+) ?(?:w|weeks?)", text, re.IGNORECASE):
        return f"{7 * int(weeks[1])}d"
    for spelled, unit in _UNITS.items():
        text = spelled.sub(unit, text)
    return re.sub(r" (?:per|an?) ", "/", text)


def _whole(value: Any, _held: object) -> Any:
    if isinstance(value, str) and len(value) > 1000:
        raise ValueError(f"expected a number of at most {_MOST_DIGITS} digits")
    if isinstance(value := quantity(value), str) and re.fullmatch(r"\d+(\.\d{3})+", value):
        raise ValueError(f'"{value}" could be a fraction; write it without points')
    return value


def _rewind(value: Any, _held: object) -> Any:
    """It is spelled as in a client's subscribe, where a minute is "m"."""
    return re.sub(r" (?=[a-z]+$)|(?<=m)in$", "", quantity(value)) if isinstance(value, str) else value


def _day(value: Any, _held: object) -> Any:
    text = str(value).strip()
    if match := re.match(r"([01]\d{3})-", text):
        raise ValueError(f"is in the year {int(match[1])}; write the year in full, as in 2027-01-31")
    # A number is read as a Unix time, so a 0 that means "never" would be a day in 1970.
    if not re.match(r"\d{4}-|[1-9]\d{9}", text):
        raise ValueError("expected a day such as 2027-01-31; leave it empty for no expiry")
    return text if isinstance(value, str) else value


# Names


def _not_blank(value: Any, _held: object) -> Any:
    if isinstance(value, str) and value and not any(each.isprintable() for each in value.replace(" ", "")):
        raise ValueError("has only spaces")
    return value


def _label(value: Any, held: object) -> Any:
    return " ".join(_not_blank(value, held).split()) if isinstance(value, str) else value


def _name(value: Any, held: object) -> Any:
    """One that stands in a URL's path, and must not look like another."""
    if (value := _label(value, held)) in (".", ".."):
        raise ValueError(f'cannot be "{value}", which no URL can hold')
    return unicodedata.normalize("NFC", value) if isinstance(value, str) else value


def _url(value: Any, held: object) -> Any:
    if isinstance(value, str) and not (value := _not_blank(value, held).strip()).isprintable():
        raise ValueError("expected a URL on one line, without invisible characters")
    return value


# Lists


def _each(value: Any, held: list[Any], split: Callable[[str], list[str]]) -> Any:
    items = [item.strip() for item in value.split(",") if item.strip()] if isinstance(value, str) else value
    if not isinstance(items, list | tuple):
        return value
    known = [item for each in held for item in each]
    _few(items)
    mended = [
        part
        for item in items
        for part in (split(item) if isinstance(item, str) and item not in known else [item])
    ]
    if value and not mended:
        raise ValueError("has only spaces or commas")
    return mended


def _patterns_in(text: str) -> list[str]:
    """A comma may be part of a channel's name, so it separates only beside a space or between patterns."""
    if text.startswith(USER_CHANNEL[0]) and text.isprintable() and ", " not in text:
        return [text.strip()]
    _few(text.replace("*,", "* ").split())
    found = []
    for word in filter(None, (word.strip(",;") if " " in text else word for word in text.split())):
        parts = word.rstrip(",").split(",")
        found += parts if all("*" in part and part.strip("*") for part in parts) else [word]
    for pattern in found:
        if not pattern.isprintable() or not (pattern.startswith(USER_CHANNEL[0]) or is_channel(pattern)):
            raise ValueError(
                f"{pattern[:80]!r} can match nothing: a channel's name has up to {MAX_NAME} visible "
                "characters, without quotes, braces, # or a final colon"
            )
    return found


def _origins(value: Any, held: list[Any]) -> Any:
    words = _each(value, held, lambda text: re.findall(r"[^\s,;]+", text))
    return _each(words, held, lambda word: [_origin(word)])


def _origin(text: str) -> str:
    """As a browser sends it: in ASCII, and without a path or a default port."""
    match = _ORIGIN.fullmatch(text) if len(text) <= 2000 else None
    if match is None or not _HOST.fullmatch(match["host"]):
        raise ValueError(f"{text[:80]!r} is not an origin, such as example.com or https://*.example.com")
    scheme, port = _PAGE_SCHEMES.get(str(match["scheme"]).lower(), match["scheme"]), match["port"]
    if port in _DEFAULT_PORTS and (scheme or _DEFAULT_PORTS[port]).lower() == _DEFAULT_PORTS[port]:
        scheme, port = _DEFAULT_PORTS[port], None
    labels = (
        each if each.isascii() else idna.encode(each, uts46=True).decode()
        for each in match["host"].split(".")
    )
    return f"{f'{scheme}://' if scheme else ''}{'.'.join(labels)}{f':{port}' if port else ''}"


def _channels(value: Any, held: list[Any]) -> Any:
    if (patterns := _each(value, held, _patterns_in)) == []:
        raise ValueError(
            "names no channel, so the webhook would never be sent; leave it out for all channels"
        )
    return patterns


def _events(value: Any, _held: object) -> Any:
    if value in ([], ()):
        raise ValueError("choose at least one, or the webhook would never be sent")
    return value


def _rows(
    model: type[Section], expand: Callable[[dict[str, Any], list[Any]], list[dict[str, Any]]]
) -> Mender:
    def mend_rows(value: Any, held: list[Any]) -> Any:
        if not isinstance(value, list | tuple) or not all(isinstance(row, dict) for row in value):
            return value
        _few(value)
        known = [row for rows in held for row in rows]
        mended, problems = list[dict[str, Any]](), list[tuple[str, str]]()
        for index, row in enumerate(value):
            with _at(f"[{index}]", problems):
                rows = expand(mend(model, row, *known), known)
                _validate(model, rows[0])  # Now, while its index is still the one that the caller knows.
                mended += rows
            if len(problems) >= _MOST_PROBLEMS:
                break
            _few(mended)
        if problems:
            raise Invalid(*problems)
        return mended

    return mend_rows


def _rule_for_each_pattern(rule: dict[str, Any], known: list[Any]) -> list[dict[str, Any]]:
    match = rule.get("match")
    if not isinstance(match, str) or any(match == each.get("match") for each in known):
        return [rule]
    try:
        patterns = _patterns_in(match)
    except ValueError as error:
        raise Invalid(("match", str(error))) from None
    if not patterns:
        raise Invalid(("match", "expected a channel's name, or a pattern such as chat-*"))
    return [rule | {"match": pattern} for pattern in patterns]


def _app_defaults(value: Any, held: list[Any]) -> Any:
    if not isinstance(value, dict):
        return value
    mended = {name: each for name, each in mend(App, value, *held).items() if each is not None}
    _validate(App, {"id": "1", "key": "k", "secret": "s"} | mended)
    return mended


def _validate(model: type[Section], values: dict[str, Any]) -> None:
    try:
        model.model_validate(values)
    except ValidationError as error:
        raise Invalid(*explain(error, model)) from None


_BY_TYPE: dict[Any, Mender] = {int: _whole, float: quantity, Rate: quantity, date: _day}
_BY_NAME: dict[tuple[type[Section], str], Mender] = {
    (Account, "name"): _name,
    (Account, "contact"): _label,
    (Plan, "name"): _name,
    (Plan, "app_defaults"): _app_defaults,
    (App, "id"): _name,
    (App, "name"): _label,
    (App, "secret"): _not_blank,
    (App, "previous_secret"): _not_blank,
    (App, "allowed_origins"): _origins,
    (App, "channels"): _rows(ChannelRule, _rule_for_each_pattern),
    (App, "webhooks"): _rows(Webhook, lambda webhook, _: [webhook]),
    (ChannelRule, "rewind"): _rewind,
    (Webhook, "url"): _url,
    (Webhook, "events"): _events,
    (Webhook, "channels"): _channels,
}
