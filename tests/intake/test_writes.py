import base64
import gzip
import json
import socket
import zlib

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.intake.formats import (
    PATHS,
    PROTOBUF,
    REMOTE_WRITE,
    attributes,
    field,
    gauge,
    json_line,
    many,
    otlp_metrics,
    series,
    snappy,
    zstd,
)
from tests.intake.rig import IntakeServer
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

TEXT = "/api/v1/import/prometheus"


@pytest.fixture(scope="module")
def server(backends):
    apps = {
        "plain": {},
        "counted": {},
        "full": {"max_series": 3},
        "churning": {"max_series": 100, "max_new_series": 2},
        "planned": {"account": "small", "max_series": 100},
        "dropping": {"max_series": 3, "drop_metrics": ["@kubernetes", "go_.*"]},
        "dropping otlp": {"drop_metrics": ["@kubernetes"]},
        "reported": {},
    }
    config = {"plans": [{"name": "small", "max_series": 2}], "accounts": [{"name": "small", "plan": "small"}]}
    with IntakeServer(backends, apps, config) as server:
        yield server
        assert "a request failed" not in server.logs


@pytest.fixture
def app(server):
    return server["plain"]


@pytest.fixture
def metric(name):
    return f"m{name}"


def values(rows, label):
    return {row["metric"].get(label): row["values"][-1] for row in rows}


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.url)
def test_every_path_stores_under_the_tokens_app(app, path, metric, victoria, store):
    assert app.send(path, metric).status == path.success
    if path.signal == "metrics":
        assert victoria.wait_for(metric)[0]["metric"] == {"__name__": metric, "kw_tenant": app.id}
    elif path.signal == "logs":
        assert store.stored["logs", app.place][-1] == {"_msg": metric}
    else:
        assert store.stored["traces", app.place][-1].name == metric


@pytest.mark.parametrize("label", ["zstd", "snappy"])
def test_zstd_is_known_by_its_magic_and_reaches_a_store_without_zstd(app, metric, victoria, label):
    answer = app.post("/api/v1/write", zstd(series(metric, value=7)), PROTOBUF | {"Content-Encoding": label})
    assert answer.status == 204
    assert victoria.wait_for(metric)[0]["values"] == [7]


def test_agents_probes_of_the_write_url_are_answered(app):
    assert app.get("/api/v1/write?get_vm_proto_version=1").body == b"1"
    assert app.get("/api/v1/write").status == 200


@pytest.mark.parametrize("credentials", ["anyone:{}", "{}:", "{}:x"])
def test_a_token_works_in_basic_auth(app, credentials):
    header = {"Authorization": "basic " + base64.b64encode(credentials.format(app.token).encode()).decode()}
    assert app.post(TEXT, b"up 1", header).status == 204


@pytest.mark.parametrize("body", [b"", field(3, field(2, b"only_metadata"))])
def test_a_request_without_series_is_fine(app, body):
    assert app.write(body).status == 204


def test_a_body_of_several_parts_arrives_whole(app, metric, victoria):
    body = b"".join(series(metric, n=n, padding="x" * 2000) for n in range(4500))
    assert app.write(body).status == 204
    assert len(victoria.wait_for(metric, 4500)) == 4500


def test_a_client_that_expects_100_continue_gets_it(app):
    head = f"POST {TEXT} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {app.token}\r\n"
    with socket.create_connection(("127.0.0.1", int(app.address.split(":")[1])), 20) as sock:
        sock.sendall(f"{head}Expect: 100-continue\r\nContent-Length: 4\r\n\r\n".encode())
        assert sock.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        sock.sendall(b"up 1")
        assert sock.recv(100).startswith(b"HTTP/1.1 204")


@pytest.mark.parametrize(
    ("encoding", "pack"),
    [
        ("gzip", gzip.compress),
        ("gzip", lambda data: gzip.compress(data[:5]) + gzip.compress(data[5:])),
        ("deflate", zlib.compress),
        ("zstd", zstd),
        ("snappy", snappy),
    ],
)
def test_logs_may_be_compressed(app, store, name, encoding, pack):
    assert (
        app.post("/insert/jsonline", pack(json_line(name) * 50_000), {"Content-Encoding": encoding}).status
        == 200
    )
    assert store.stored["logs", app.place][-50_000:] == [{"_msg": name}] * 50_000


def test_text_keeps_escapes_times_and_quoted_names(app, metric, victoria):
    lines = [
        "# HELP ignored",
        "",
        f'{metric}{{n="escapes",text="a\\"b\\\\c\\nd}} é",}} 1.5',
        f'  {metric} {{ n = "spaces" }}\t2e3  ',
        f'{{"{metric}",n="quoted","a.b"="c"}} 3 # {{trace="1"}} 1',
    ]
    assert app.post(TEXT, "\n".join(lines).encode()).status == 204
    rows = victoria.wait_for(metric, 3)
    assert values(rows, "n") == {"escapes": 1.5, "spaces": 2000, "quoted": 3}
    assert values(rows, "text")['a"b\\c\nd} é'] == 1.5
    at = rows[0]["timestamps"][0] - 60_000
    app.post(TEXT, f"{metric}_ms 1 {at}\n{metric}_s 1 {at / 1000}".encode())
    assert [row["timestamps"] for row in victoria.wait_for(f'{{__name__=~"{metric}_.+"}}', 2)] == [[at], [at]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_lines_as_any_system_saves_them(app, store, encoding, newline):
    before = app.report()["taken"].get("samples", 0)
    assert app.post(TEXT, f'a{{b="é"}} 1{newline}c 2{newline}'.encode(encoding)).status == 204
    assert app.report()["taken"]["samples"] == before + 2
    assert app.post("/insert/jsonline", f'{{"a":"é"}}{newline}{{"b":2}}'.encode(encoding)).status == 200
    assert store.stored["logs", app.place][-2:] == [{"a": "é"}, {"b": 2}]


@pytest.mark.parametrize(
    "line", ["up", "up one", 'up{a="1" 1', "up{a=1} 1", 'up{a="1",a="2"} 1', "up 1 nan", "{} 1"]
)
def test_a_bad_line_of_text_is_named_and_the_rest_is_stored(app, line):
    before = app.report()["taken"].get("samples", 0)
    answer = app.post(TEXT, f"good 1\n{line}\nbetter 2".encode())
    assert (answer.status, answer.headers["X-Keepwire-Left-Out"]) == (204, "bad_line=1")
    report = app.report()
    assert (report["taken"]["samples"], report["examples"]["bad_line"]["name"]) == (
        before + 2,
        f"line 2: {line}",
    )
    alone = app.post(TEXT, f"# HELP\n{line}\n".encode())
    assert (alone.status, alone.body[:7]) == (400, b"line 2 ")


def test_log_lines_that_the_store_would_skip_are_counted(app, store, name):
    wide = json.dumps(dict.fromkeys(map(str, range(1001)), 1)).encode()
    answer = app.post(
        "/insert/jsonline", b"[1]\nnot json\n" + wide + b"\n" + json_line("x" * 300_000) + json_line(name)
    )
    assert (answer.status, answer.headers["X-Keepwire-Left-Out"]) == (200, "bad_line=4")
    assert json.loads(store.seen[-1].body) == {"_msg": name}


def test_log_options_pass_and_a_clients_tenant_and_debug_switch_do_not(app, store, name):
    headers = {
        "VL-Stream-Fields": "host",
        "VL-Debug": "1",
        "AccountID": "7",
        "ProjectID": "8",
        "Cookie": "a=b",
    }
    assert app.post("/logs/jsonline?_msg_field=text&debug=1", json_line(name), headers).status == 200
    assert store.seen[-1].parameters == {"_msg_field": ["text"], "_stream_fields": ["host"]}
    assert store.stored["logs", app.place][-1] == {"_msg": name}


@pytest.mark.parametrize("padding", [0, 3], ids=["parsed whole", "parsed in parts"])
def test_an_attribute_without_a_value_reaches_the_store_with_an_empty_one(app, store, padding):
    def request(**value):
        nested = {"key": "map", "value": {"kvlist_value": {"values": [{"key": "inner", **value}]}}}
        both = {"attributes": [{"key": "outer", **value}, nested]}
        span = {"name": "odd", "end_time_unix_nano": 7, "events": [both], "links": [both], **both}
        scope = {"scope": both, "spans": [span, *[{"name": "x" * 2**20}] * padding], "schema_url": "a"}
        return ExportTraceServiceRequest(resource_spans=[{"resource": both, "scope_spans": [scope]}])

    assert app.post("/v1/traces", request().SerializeToString(), PROTOBUF).status == 200
    assert ExportTraceServiceRequest.FromString(store.seen[-1].body) == request(value={})


def test_otlp_points_of_every_kind_become_series(app, metric, victoria):
    typed = [
        {"key": "flag", "value": {"bool_value": True}},
        {"key": "ratio", "value": {"double_value": 0.00001}},
        {"key": "list", "value": {"array_value": {"values": [{"int_value": 1}, {"string_value": "a"}]}}},
        *attributes(host="point"),
    ]
    totals = {"count": 6, "sum": 9.5}
    buckets = {"bucket_counts": [1, 2, 3], "explicit_bounds": [0.5, 10]}
    powers = {"scale": 0, "zero_count": 1, "positive": {"offset": 1, "bucket_counts": [2, 0, 3]}}
    quantiles = {"quantile_values": [{"quantile": 0.99, "value": 4}]}
    body = otlp_metrics(
        {"name": f"{metric}.sum", "sum": {"data_points": [{"as_int": 5, "attributes": typed}]}},
        {"name": f"{metric}.h", "histogram": {"data_points": [totals | buckets]}},
        {"name": f"{metric}.e", "exponential_histogram": {"data_points": [totals | powers]}},
        {"name": f"{metric}.s", "summary": {"data_points": [totals | quantiles]}},
        host="resource",
        zone="a",
    )
    assert app.post("/opentelemetry/v1/metrics", body, PROTOBUF)[::2] == (200, b"")
    rows = victoria.wait_for(f'{{__name__=~"{metric}.+"}}', 14)

    def of(suffix):
        return [row for row in rows if row["metric"]["__name__"] == metric + suffix]

    labels = {"flag": "true", "ratio": "0.00001", "list": '[1,"a"]', "host": "point", "zone": "a"}
    assert of(".sum")[0]["metric"] == labels | {
        "__name__": f"{metric}.sum",
        "kw_tenant": app.id,
        "resource.host": "resource",
    }
    assert values(of(".h_bucket"), "le") == {"0.5": 1, "10": 3, "+Inf": 6}
    assert values(of(".e_bucket"), "vmrange") == {
        "0.000e+00...0.000e+00": 1,
        "2.000e+00...4.000e+00": 2,
        "8.000e+00...1.600e+01": 3,
    }
    assert values(of(".s"), "quantile") == {"0.99": 4}
    for kind in "hes":
        assert (of(f".{kind}_count")[0]["values"], of(f".{kind}_sum")[0]["values"]) == ([6], [9.5])


def test_known_series_keep_flowing_when_the_budget_is_full(server, victoria):
    app = server["full"]
    assert app.left_out(many("up", 5)) == "max_series=2"
    assert app.left_out(series("up", n=9), series("up", n=1, value=42), series("up", n=9)) == "max_series=2"
    assert app.post(TEXT, b'up{n="2"} 43\nother 1').headers["X-Keepwire-Left-Out"] == "max_series=1"
    wait_until(lambda: values(victoria.export(app.selector), "n") == {"0": 1, "1": 42, "2": 43})
    report = app.report()
    assert (report["active_series"], report["max_series"], report["left_out"]) == (3, 3, {"max_series": 5})


def test_new_series_a_day_have_a_budget_of_their_own(server):
    assert server["churning"].left_out(many("up", 3)) == "max_new_series=1"
    assert server["churning"].left_out(many("up", 2)) is None


def test_the_plan_caps_the_apps_budget(server):
    assert server["planned"].left_out(many("up", 5)) == "max_series=3"


def test_drop_rules_come_before_the_budget_and_keep_sum_and_count(server, victoria):
    app = server["dropping"]
    kept = {"apiserver_request_seconds_sum", "apiserver_request_seconds_count", "cargo_go_bucket"}
    body = many("apiserver_request_seconds_bucket", 10) + series("go_threads") + b"".join(map(series, kept))
    assert app.left_out(body) == app.left_out(body) == "drop_rule=11"
    assert set(values(victoria.wait_for(app.selector, 3), "__name__")) == kept


def test_otlp_reports_what_was_left_out_as_a_partial_success(server, victoria):
    app, point = (
        server["dropping otlp"],
        {"count": 1, "sum": 1, "bucket_counts": [1, 0], "explicit_bounds": [1]},
    )
    answer = app.post(
        "/v1/metrics", otlp_metrics({"name": "etcd_wait", "histogram": {"data_points": [point]}}), PROTOBUF
    )
    partial = ExportMetricsServiceResponse.FromString(answer.body).partial_success
    assert (answer.status, partial.rejected_data_points) == (200, 1)
    assert partial.error_message == 'left out: drop_rule=2, such as etcd_wait_bucket{le="1"}'
    assert set(values(victoria.wait_for(app.selector, 2), "__name__")) == {"etcd_wait_count", "etcd_wait_sum"}


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (series("a", ("__name__", "b")), "bad_labels"),
        (series("a", ("", "b")), "bad_labels"),
        (series(None, job="x"), "bad_labels"),
        (series("a", text="x" * 4097), "label_too_long"),
        (series("a" * 257), "label_too_long"),
        (series("a", vm_account_id=7), "reserved_label"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_series_that_the_store_would_mangle_is_left_out(app, bad, cause):
    assert app.left_out(bad, series("fine", about="kw_tenant")) == f"{cause}=1"


def test_the_report_names_heavy_metrics_and_changing_labels_and_previews_a_rule(server):
    app = server["reported"]
    app.write(*(series("http_bucket", le=n % 10, request_id=n) for n in range(5000)), many("up", 3))
    report = app.report()
    assert report["metrics"] == [{"name": "http_bucket", "series": 5000}, {"name": "up", "series": 3}]
    assert report["labels"][0] == {"name": "request_id", "values": pytest.approx(5000, rel=0.2)}
    assert report["labels"][1] == {"name": "le", "values": 10}
    assert report["samples_per_second"] > 0
    preview = server.ask_intake("preview", app=app.id, rule=".*_bucket")
    assert (preview["series"], preview["of"]) == (5000, 5003)


def test_what_was_stored_is_metered(server, store):
    app = server["counted"]
    two_samples = series("up", at=1_000)[2:] + field(2, b"\x10\x01")
    app.post("/api/v1/write", snappy(field(1, two_samples) + series("a", kw_tenant=1)), REMOTE_WRITE)
    for path in PATHS[1:]:
        app.send(path, "up")
    taken = {"samples": 4, "log_lines": 3, "spans": 1}
    taken["log_bytes"] = sum(len(seen.body) for seen in store.seen if "traces" not in seen.path)
    taken["trace_bytes"] = len(PATHS[-1].body("up"))
    assert app.report()["taken"] == taken
    wait_until(
        lambda: (
            [row["amounts"] for row in json.loads(server.console_get(f"/api/v1/usage?app={app.id}"))]
            == [taken | {"new_streams": 1, "messages": 0, "peak_connections": 0}]
        ),
        60,
    )


def test_otlp_attributes_cannot_name_the_metric(app, metric, victoria):
    assert app.post("/v1/metrics", otlp_metrics(gauge(metric, __name__="other")), PROTOBUF).status == 200
    assert victoria.wait_for(metric)
