"""Prometheus remote write 1.0, which is also what every other metrics format is turned into.

The same bytes are read through several partial schemas, so that the parser's C does the work and no Python
runs for each label or sample:

    WriteRequest {1 timeseries, 3 metadata}    Label {1 name, 2 value}
    TimeSeries {1 labels, 2 samples, 3 exemplars, 4 histograms}    Sample {1 value, 2 milliseconds}
"""

import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress
from typing import Any

from google.protobuf.message import DecodeError

from keepwire.tools.intake.formats.protobuf import (
    Schemas,
    Walker,
    build_messages,
    corrupt,
    field,
    too_many,
    varint,
)
from keepwire.tools.intake.refusals import Refused

Labels = dict[bytes, bytes]

NAME = b"__name__"
MAX_NAME = 256  # Beyond these VictoriaMetrics cuts a label short, or drops the series without a word.
MAX_VALUE = 4096
PART_SIZE = 4 * 1024 * 1024  # The most that is parsed at once.

_SCHEMAS: Schemas = {
    "Opaque": [("timeseries", 1, True, None)],
    "Labelled": [("timeseries", 1, True, "RawLabels")],
    "RawLabels": [("labels", 1, True, None)],
    # Declared as one series, so that the parser merges them all and their samples form one list.
    "Merged": [("timeseries", 1, False, "Samples")],
    "Samples": [("label", 1, False, None), ("samples", 2, True, None), ("histograms", 4, True, None)],
    "AllLabels": [("timeseries", 1, False, "RawLabels")],
    "Shaped": [("timeseries", 1, True, "Names")],
    "Names": [("labels", 1, True, "Name")],
    "Name": [("name", 1, False, None)],
    "Labels": [("labels", 1, True, "Label")],
    "Label": [("name", 1, False, None), ("value", 2, False, None)],
}
_MESSAGES = build_messages(_SCHEMAS)


def _parse(schema: str, data: bytes) -> Any:
    try:
        return _MESSAGES[schema].FromString(data)
    except DecodeError:
        raise corrupt() from None


def parts(request: bytes, max_series: int) -> Iterator[bytes]:
    """The request, cut between series into requests of at most PART_SIZE."""
    begun = done = 0
    if len(request) > PART_SIZE:
        for _, _, end in Walker(max_series).spans(memoryview(request)):
            if end - begun > PART_SIZE and done > begun:
                yield request[begun:done]
                begun = done
            if end - begun > PART_SIZE:
                break
            done = end
    if len(request) - begun > PART_SIZE:
        raise Refused("too_large", f"one series may take {PART_SIZE} bytes of a request")
    yield request[begun:]


def label_sets(request: bytes, room: int, max_series: int) -> tuple[bytes, Sequence[bytes]]:
    """The labels of all series together, and each one's: a TimeSeries that holds nothing else."""
    message = _parse("Labelled", request)
    if len(message.timeseries) > room:
        raise too_many(max_series)
    message.DiscardUnknownFields()
    together = message.SerializeToString()
    return together, _parse("Opaque", together).timeseries  # A list would copy every series.


def labels_of(label_set: bytes, at_most: int) -> list[tuple[bytes, bytes]]:
    return [(label.name, label.value) for label in _parse("Labels", label_set).labels[:at_most]]


class LabelSets:
    """Many series' labels at once. Series differ mostly in values, so what they share is looked at once."""

    def __init__(self, label_sets: list[bytes]) -> None:
        self._each = label_sets
        self._together = _MESSAGES["Opaque"](timeseries=label_sets).SerializeToString()

    def shapes(self) -> list[bytes]:
        """Each one's labels without their values, for `labels_of`."""
        message = _parse("Shaped", self._together)
        message.DiscardUnknownFields()
        return list(_parse("Opaque", message.SerializeToString()).timeseries[:])

    def values_at(self, places: Iterable[int | None]) -> list[bytes]:
        """Of each one, the value of the label at its place."""
        labels = [  # It is nearly always the first, with a length of one byte.
            each[2 : 2 + each[1]] if at == 0 and each[1] < 128 else _label_at(each, at)
            for each, at in zip(self._each, places, strict=True)
        ]
        values = {label: _parse("Label", label).value for label in set(labels)}
        return list(map(values.__getitem__, labels))

    def distinct(self) -> list[tuple[bytes, bytes]]:
        """For estimates: a label is cut where its usual encoding has the name and the value."""
        labels = set(_parse("AllLabels", self._together).timeseries.labels[:])
        return [(label[2 : (end := label[1] + 2)], label[end + 2 :]) for label in labels]


def _label_at(label_set: bytes, place: int | None) -> bytes:
    return b"" if place is None else bytes(_parse("RawLabels", label_set).labels[place])


def with_extra(labels: Labels, extra: Labels) -> Labels:
    """A label that is replaced stays as exported_NAME, as in Prometheus, or its series would merge."""
    if not extra:
        return labels
    replaced = {name: labels[name] for name in extra if labels.get(name, extra[name]) != extra[name]}
    for name, value in replaced.items():
        while name in labels or name in extra:
            name = b"exported_" + name
        labels = labels | {name: value}
    return labels | extra


def each_with_extra(request: bytes, extra: Labels, max_labels: int) -> Iterator[bytes]:
    """Each series as a whole request. One whose labels will not pass the checks stays as it is."""
    added = _encode_labels(extra)
    for series in _parse("Opaque", request).timeseries:
        if not any(name in series for name in extra):
            yield field(1, added + series)
            continue
        pairs, rest = labels_of(series, max_labels + 1), _parse("RawLabels", series)
        if len(pairs) > max_labels or len(dict(pairs)) < len(pairs):
            yield field(1, series)
        else:
            del rest.labels[:]
            yield field(1, _encode_labels(with_extra(dict(pairs), extra)) + rest.SerializeToString())


def count_samples(request: bytes) -> int:
    merged = _parse("Merged", request).timeseries
    return len(merged.samples) + len(merged.histograms)


def only(request: bytes, wanted: Iterable[bool]) -> bytes:
    """The request with just the wanted series. Its metadata stays."""
    message = _parse("Opaque", request)
    kept = list(compress(message.timeseries[:], wanted))
    del message.timeseries[:]
    message.timeseries.extend(kept)
    return bytes(message.SerializeToString())


def encode_series(labels: Mapping[bytes, bytes], value: float, milliseconds: int) -> bytes:
    """A whole request of one sample. Requests can be joined end to end."""
    sample = b"\x09" + struct.pack("<d", value) + b"\x10" + varint(milliseconds)
    return field(1, _encode_labels(labels) + field(2, sample))


def _encode_labels(labels: Mapping[bytes, bytes]) -> bytes:
    return b"".join(
        [field(1, field(1, name) + field(2, text)) for name, text in sorted(labels.items()) if text]
    )


def too_large(limit: int) -> Refused:
    return Refused("too_large", f"the series take more than {limit} bytes; send smaller batches")


def gather(series: Iterable[bytes], max_size: int) -> Iterator[bytes]:
    """Joins what `encode_series` made into requests that are quick to check."""
    part, total = bytearray(), 0
    for each in series:
        part += each
        total += len(each)
        if total > max_size:
            raise too_large(max_size)
        if len(part) > PART_SIZE // 8:
            yield bytes(part)
            part.clear()
    if part:
        yield bytes(part)
