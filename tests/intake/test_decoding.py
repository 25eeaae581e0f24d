"""Whatever bytes come, a decoder gives an answer or a refusal. Any other error would be retried for ever."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keepwire.tools.intake import attributes, compression, lines, otlp, remote_write, spans
from keepwire.tools.intake.refusals import Refused
from keepwire.tools.intake.routes import find
from tests.intake.formats import (
    field,
    gauge,
    json_line,
    many,
    otlp_logs,
    otlp_metrics,
    otlp_traces,
    snappy,
    zstd,
)

POWERS = {"scale": -3, "count": 1, "positive": {"offset": 2**20, "bucket_counts": [1]}}
HISTOGRAM = {"name": "e", "exponential_histogram": {"data_points": [POWERS]}}


def check_series(request):
    for part in remote_write.parts(request, 100):
        label_sets = remote_write.label_sets(part, 100, 100)[1]
        for label_set in label_sets:
            remote_write.labels_of(label_set, 30)
        remote_write.count_samples(remote_write.only(part, [True] * len(label_sets)))


DECODERS = {
    "remote write": (many("up", 2), check_series),
    "text": (b'up{a="b\\n",c="d"} 1 2\n', lambda body: list(lines.text_series(body, 1, 100))),
    "json": (json_line("é"), lambda body: lines.json_lines(body, 100)),
    "metrics": (
        otlp_metrics(gauge("up", a="b"), HISTOGRAM, c="d"),
        lambda b: list(otlp.metric_series(b, 1, 100)),
    ),
    "logs": (otlp_logs("hello"), lambda body: otlp.count_records(body, 100)),
    "traces": (otlp_traces("hello"), lambda body: attributes.with_values(body, 100)),
    "zstd": (zstd(many("up", 2)), lambda body: compression.decompress(body, "zstd", 1000)),
    "snappy": (snappy(many("up", 2)), lambda body: compression.decompress(body, "snappy", 1000)),
}


@pytest.mark.parametrize("name", DECODERS)
def test_a_damaged_body_is_read_or_refused(name):
    good, decode = DECODERS[name]
    decode(good)
    refused = 0
    for at in range(len(good)):
        changes = [good[:at] + bytes([byte]) + good[at + 1 :] for byte in b'\x00\x0b\x7f\x80\xff"\\{']
        for body in (good[:at], *changes):
            try:
                decode(body)
            except Refused:
                refused += 1
    assert refused


@given(st.dictionaries(st.sampled_from(["start", "end", "step", "query"]), st.text("0123456789.-+:TZ[]hine")))
def test_any_times_are_read_or_refused(given):
    def is_bounded(parameters):
        names = [
            name for name, _ in spans.bounded(find("/api/v1/query_range"), list(parameters.items()), 3600)
        ]
        return names.count("start") == names.count("end") == 1

    good = {"start": "1700000000", "end": "1700000600", "step": "60", "query": "up"}
    assert is_bounded(good)
    for parameters in (given, good | given):  # Alone, nearly all would be refused for their first value.
        with suppress(Refused):
            assert is_bounded(parameters)


def test_a_resource_in_pieces_has_the_limit_of_a_whole_one():
    piece = field(1, field(1, field(1, b"k") + field(2, field(1, b"v" * 100_000))))
    scope = field(2, field(2, field(1, b"up") + field(5, field(1, b""))))
    assert len(list(otlp.metric_series(field(1, piece * 2 + scope), 1, 100))) == 1
    with pytest.raises(Refused, match="a resource or a data point may take"):
        list(otlp.metric_series(field(1, piece * 3 + scope), 1, 100))


def test_a_large_request_is_cut_between_series_and_one_huge_series_is_refused():
    one = field(1, bytes(remote_write.PART_SIZE // 3 + 1))
    assert list(remote_write.parts(one * 5, 100)) == [one * 2, one * 2, one]
    with pytest.raises(Refused, match="one series may take"):
        list(remote_write.parts(one + field(1, bytes(remote_write.PART_SIZE)), 100))


def test_a_huge_span_or_too_many_attributes_to_mend_are_refused():
    for span in (field(5, bytes(2**21)), field(9, b"") * 1000):
        with pytest.raises(Refused) as refusal:
            attributes.with_values(field(1, field(2, field(2, span))), 100)
        assert refusal.value.cause == "too_large"
