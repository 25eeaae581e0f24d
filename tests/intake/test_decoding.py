"""Whatever bytes come, a decoder gives an answer or a refusal. Any other error would be retried for ever."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keepwire.tools.intake import spans
from keepwire.tools.intake.formats import (
    compression,
    elasticsearch,
    json_lines,
    loki,
    otlp,
    remote_write,
    text,
    traces,
)
from keepwire.tools.intake.formats import otlp_logs as otlp_log_lots
from keepwire.tools.intake.formats.logs import Options
from keepwire.tools.intake.formats.otlp_labels import Labeller
from keepwire.tools.intake.formats.otlp_metrics import Translation
from keepwire.tools.intake.left_out import LeftOut
from keepwire.tools.intake.refusals import Refused
from keepwire.tools.intake.routes import find
from tests.intake.formats import (
    as_json,
    field,
    gauge,
    json_line,
    loki_json,
    loki_protobuf,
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
        together = remote_write.LabelSets(label_sets)
        together.values_at([0 if remote_write.labels_of(shape, 30) else None for shape in together.shapes()])
        list(remote_write.each_with_extra(part, {b"n": b"x"}, 30))
        remote_write.count_samples(remote_write.only(part, [True] * len(label_sets)))


def translate(body):
    return list(Translation(Labeller((), {}, 29), LeftOut(), 1, 100).series(body))


def bulk_lots(body, options, left_out, limit):
    return elasticsearch.Bulk(left_out).lots(body, options, limit)


def logs_by(lots, *stream_fields):
    def decode(body):
        left_out = LeftOut()
        list(lots(body, Options({"_stream_fields": stream_fields}), left_out, 100))
        if left_out.counts:
            raise Refused("corrupt", left_out.explanation())

    return decode


DECODERS = {
    "remote write": (many("up", 2), check_series),
    "text": (
        b'up{a="b\\n",c="d"} 1 2\n',
        lambda body: list(text.series(body, {b"a": b"e"}, LeftOut(), 1, 100)),
    ),
    "json": (b'{"_msg":"\xc3\xa9\\ud83d","a":{"b":1},"_time":"1"}\n', logs_by(json_lines.lots, "a.b")),
    "array": (b'[{"_msg":"x"},\n{"_stream":"{a=\\"b\\"}"}]', logs_by(json_lines.lots)),
    "bulk": (b'{"index":{}}\n' + json_line("x"), logs_by(bulk_lots)),
    "loki json": (loki_json("x", a="b"), logs_by(loki.json_lots)),
    "loki protobuf": (loki_protobuf("x", a="b"), logs_by(loki.protobuf_lots)),
    "otlp json": (as_json(otlp_traces("x")), lambda body: otlp.from_json(body, "traces", 100)),
    "logs by field": (otlp_logs("hello", host="a"), logs_by(otlp_log_lots.lots, "host")),
    "metrics": (
        otlp_metrics(gauge("up", a="b"), HISTOGRAM, c="d"),
        translate,
    ),
    "logs": (otlp_logs("hello"), logs_by(otlp_log_lots.lots)),
    "traces": (otlp_traces("hello"), lambda body: traces.with_values(body, 100)),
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
    piece = field(1, field(1, field(1, b"k") + field(2, field(1, b"v" * 4000)))) * 25
    scope = field(2, field(2, field(1, b"up") + field(5, field(1, b""))))
    assert len(translate(field(1, piece * 2 + scope))) == 1
    with pytest.raises(Refused, match="a resource or a data point may take"):
        translate(field(1, piece * 3 + scope))


def test_a_large_request_is_cut_between_series_and_one_huge_series_is_refused():
    one = field(1, bytes(remote_write.PART_SIZE // 3 + 1))
    assert list(remote_write.parts(one * 5, 100)) == [one * 2, one * 2, one]
    with pytest.raises(Refused, match="one series may take"):
        list(remote_write.parts(one + field(1, bytes(remote_write.PART_SIZE)), 100))


def test_a_huge_span_or_too_many_attributes_to_mend_are_refused():
    for span in (field(5, bytes(2**21)), field(9, b"") * 1000):
        with pytest.raises(Refused) as refusal:
            traces.with_values(field(1, field(2, field(2, span))), 100)
        assert refusal.value.cause == "too_large"


def test_a_resource_that_names_its_service_twice_is_refused():
    named = field(1, field(1, field(1, b"service.name") + field(2, field(1, b"shop"))))
    assert traces.count_spans(field(1, named + field(2, field(2, b"") * 2)), 100) == 2
    with pytest.raises(Refused, match="twice"):
        traces.count_spans(field(1, named * 2), 100)
