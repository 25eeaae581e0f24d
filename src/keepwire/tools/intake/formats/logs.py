"""What the formats of logs share: a request's options, and the lots in which lines meet the stream budget.

The budget holds only if the store puts each line in the stream that was counted here, and a stream that has
one field twice crashes VictoriaLogs. So whatever names a stream is written out afresh.
"""

import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress
from typing import NamedTuple

import msgspec

from keepwire.tools.intake.formats.lines import STEP
from keepwire.tools.intake.formats.protobuf import too_many
from keepwire.tools.intake.refusals import Refused

Item = tuple[bytes, bytes, int]  # As the back end takes it, its stream, and its number of lines.
Value = str | tuple[str]  # What is not a text is described in a tuple, so that no text can equal it.

OPTIONS = {  # VictoriaLogs takes each as a parameter or as a header.
    "_msg_field": "VL-Msg-Field",
    "_time_field": "VL-Time-Field",
    "_stream_fields": "VL-Stream-Fields",
    "ignore_fields": "VL-Ignore-Fields",
    "decolorize_fields": "VL-Decolorize-Fields",
    "extra_fields": "VL-Extra-Fields",
}
MAX_STREAM_FIELDS = 50
LONGEST_NAME = 128  # Of a field, in bytes.
_MAX_OPTION_VALUES = 200
_NEVER_OF_A_STREAM = ("_msg", "_stream", "_stream_id")
_NOT_UTF8 = re.compile("[\ud800-\udfff]")  # What such a byte of a header becomes.
is_field_name = re.compile(r'(?!\s)[^=}"\\,\x00-\x1f]{1,128}(?<!\s)').fullmatch


class Lot(NamedTuple):
    """Items that can be joined into the back end's body, each of them in one stream."""

    items: list[bytes] | bytes  # Or lines, which are cut apart only if some must go.
    streams: list[bytes]  # Each item's, as a JSON object.
    sizes: list[int] | None = None  # The lines in each item, unless that is one.
    places: Iterable[int | None] | None = None  # Where each was in the request.

    def joined(self, wanted: Iterable[bool] | None = None) -> bytes:
        if isinstance(self.items, bytes) and wanted is None:
            return self.items
        items = io.BytesIO(self.items) if isinstance(self.items, bytes) else self.items
        return b"".join(items if wanted is None else compress(items, wanted))


def in_lots(source: Iterable[Item], limit: int) -> Iterator[Lot]:
    items, streams, sizes, weight, total = [], [], [], 0, 0
    for item, stream, size in source:
        if (total := total + size) > limit:
            raise too_many(limit)
        items.append(item)
        streams.append(stream)
        sizes.append(size)
        if (weight := weight + len(item) + len(stream)) > STEP:
            yield Lot(items, streams, sizes)
            items, streams, sizes, weight = [], [], [], 0
    if items:
        yield Lot(items, streams, sizes)


class Options:
    def __init__(self, given: Mapping[str, Sequence[str]]) -> None:
        lists = {
            name: [word for word in map(str.strip, ",".join(given.get(name, ())).split(",")) if word]
            for name in OPTIONS
        }
        if max(map(len, lists.values())) > _MAX_OPTION_VALUES:
            raise Refused("corrupt", f"an option for logs may name {_MAX_OPTION_VALUES} fields")
        if any(_NOT_UTF8.search(word) for words in lists.values() for word in words):
            raise Refused("corrupt", "an option for logs must be in UTF-8")
        self._lists = lists
        self._ignored_prefixes = tuple(name[:-1] for name in lists["ignore_fields"] if name.endswith("*"))
        self.extra = dict(each.partition("=")[::2] for each in lists["extra_fields"])
        if not all((*self.extra, *self.extra.values())):
            raise Refused("corrupt", "extra_fields must be of the form name=value")
        self.time_fields = lists["_time_field"] or ["_time"]
        self.use_stream_fields(lists["_stream_fields"])

    def use_stream_fields(self, names: Sequence[str]) -> None:
        kept = {name for name in names if name in self.extra or not self.ignores(name)}
        # The store would take some of these out of a stream, and so make one that was not counted.
        taken = *self._lists["_msg_field"], *self.time_fields
        self.stream_fields = tuple(sorted(kept.difference(_NEVER_OF_A_STREAM, taken)))
        if len(kept) > MAX_STREAM_FIELDS or not all(
            is_field_name(name) and name.count(".") <= 8 for name in kept
        ):
            rule = f'{MAX_STREAM_FIELDS} names of up to 128 characters and 8 dots, without =, }}, " or \\'
            raise Refused("corrupt", f"_stream_fields may have {rule}")

    def ignores(self, name: str) -> bool:
        """Whether the store discards a line's own field of that name."""
        return (
            name in self.extra
            or name in self._lists["ignore_fields"]
            or name.startswith(self._ignored_prefixes)
        )

    def parameters(self) -> list[tuple[str, str]]:
        extra = [f"{name}={value}" for name, value in self.extra.items()]
        lists = self._lists | {"_stream_fields": list(self.stream_fields), "extra_fields": extra}
        return [(name, ",".join(values)) for name, values in lists.items() if values]

    def stream_of(self, fields: Sequence[tuple[str, Value]]) -> bytes | None:
        """None if the store would crash on it, or skip its lines."""
        kept = [(name, value) for name, value in fields if value and not self.ignores(name)]
        stream = dict(sorted(kept))
        if len(stream) < len(kept) or not all(map(_store_takes, stream)):
            return None
        return msgspec.json.encode(stream)


def _store_takes(name: str) -> bool:
    return 0 < len(name.encode()) <= LONGEST_NAME and "=" not in name and "}" not in name
