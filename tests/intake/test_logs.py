"""Logs in every format, written to a real VictoriaLogs and read back, and the real agents that send them."""

import gzip
import http.client
import json
import os
import socket
import subprocess
import time
from itertools import count
from urllib.parse import urlencode

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import (
    ExportLogsServiceRequest,
    ExportLogsServiceResponse,
)

from keepwire.tools.console.agent_settings import agent_settings
from tests.console.support import ok, refusal
from tests.intake import programs
from tests.intake.collector import collector
from tests.intake.formats import (
    JSON,
    PROTOBUF,
    as_json,
    attributes,
    bulk,
    json_line,
    loki_json,
    loki_protobuf,
    otlp_logs,
    series,
    snappy,
    zstd,
)
from tests.intake.rig import Client, IntakeServer
from tests.intake.victoria_logs import victoria_logs
from tests.support.services import ROOT, free_port, require
from tests.support.waiting import PATIENCE, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(programs.BUILD_TIME)]

LINES, LOKI, QUERY = "/insert/jsonline", "/loki/api/v1/push", "/select/logsql/query"
BY_HOST = "?_stream_fields=host"
SNAPPY = PROTOBUF | {"Content-Encoding": "snappy"}


def otlp_event(text, host):
    return otlp_logs({"body": {"string_value": text}, "attributes": attributes(host=host)}, zone="a")


WAYS = {  # A path, its headers, and what makes a body of one line from its text and its stream's host.
    "lines": (LINES + BY_HOST, {}, lambda text, host: json_line(text, host=host)),
    "array": (
        LINES + BY_HOST,
        JSON,
        lambda text, host: json.dumps([{"host": host, "_msg": text}], indent=2).encode(),
    ),
    "bulk": ("/_bulk" + BY_HOST, {}, lambda text, host: bulk(text, host=host)),
    "bulk to an index": (
        "/insert/elasticsearch/logs/_bulk" + BY_HOST,
        {},
        lambda text, host: bulk(text, host=host),
    ),
    "loki json": (LOKI, JSON, lambda text, host: loki_json(text, host=host)),
    "loki json, gzip": (
        LOKI,
        JSON | {"Content-Encoding": "gzip"},
        lambda text, host: gzip.compress(loki_json(text, host=host)),
    ),
    "loki protobuf": ("/insert" + LOKI, PROTOBUF, lambda text, host: snappy(loki_protobuf(text, host=host))),
    "loki as from vector": (LOKI, SNAPPY, lambda text, host: snappy(loki_protobuf(text, host=host))),
    "otlp": ("/v1/logs", PROTOBUF, lambda text, host: otlp_logs(text, host=host)),
    "otlp by a record's field": ("/v1/logs" + BY_HOST, PROTOBUF, otlp_event),
    "otlp json": (
        "/v1/logs",
        JSON,
        lambda text, host: as_json(otlp_logs(text, host=host), ExportLogsServiceRequest),
    ),
}
_fresh = count()


@pytest.fixture(scope="module")
def logs():
    with victoria_logs("-delete.enable", "-retentionPeriod=1y") as logs:
        yield logs


@pytest.fixture(scope="module")
def server(logs, backends):
    apps = {f"plain {n}": {} for n in range(100)} | {f"two streams {way}": {"max_streams": 2} for way in WAYS}
    apps |= {"one stream": {"max_streams": 1}, "one tail": {"max_queries": 1}}
    with IntakeServer(backends | {"logs_url": logs.url}, apps) as server:
        yield server
        assert "a request failed" not in server.logs


@pytest.fixture
def app(server):
    """One that has written nothing."""
    return server[f"plain {next(_fresh)}"]


@pytest.fixture
def other(server):
    return server[f"plain {next(_fresh)}"]


def send(app, way, text, host):
    path, headers, body = WAYS[way]
    answer = app.post(path, body(text, host), headers | {"AccountID": "1", "X-Scope-OrgID": "1"})
    assert answer.status in (200, 204), answer
    return answer


def read(app, query="*", **parameters):
    answer = app.read(QUERY, {"query": query, **parameters}, headers={"AccountID": "1"})
    assert answer.status == 200, answer
    return [json.loads(line) for line in answer.body.splitlines()]


def snippet(app, agent):
    (text,) = [each.text for each in agent_settings(f"http://{app.address}") if each.name == agent]
    return text.replace("TOKEN", app.token)


@pytest.mark.parametrize("way", WAYS)
def test_two_tenants_each_read_back_their_own(app, other, logs, way):
    for client, text in ((app, 'mine é "😀"'), (other, "theirs")):
        assert send(client, way, text, 'a "b"\\é').headers["X-Keepwire-Left-Out"] is None
        logs.wait_for(client)
    assert [(line["_msg"], line["_stream"]) for line in read(app)] == [
        ('mine é "😀"', '{host="a \\"b\\"\\\\é"}')
    ]
    assert [line["_msg"] for line in read(other)] == ["theirs"]


def test_no_kind_of_query_shows_another_tenants_lines(app, other, logs):
    for client, word in ((app, "mine"), (other, "theirs")):
        client.post(f"{LINES}?_stream_fields={word}", json_line(word, **{word: word}))
        logs.wait_for(client)
    span = {"start": time.time() - 600, "end": time.time() + 60, "step": "1m", "keep_const_fields": 1}
    stats = "* | stats by (_msg) count() as lines"
    asked = {path: {} for path in ("query", "facets", "streams", "field_names", "stream_field_names")}
    asked |= {
        "hits": {"field": "_msg"},
        "field_values": {"field": "_msg"},
        "stream_field_values": {"field": "mine"},
    }
    asked |= {"stats_query": {"query": stats}, "stats_query_range": {"query": stats}}
    for path, parameters in asked.items():
        answer = app.read(
            f"/select/logsql/{path}", {"query": "*"} | span | parameters, headers={"AccountID": other.id}
        )
        assert (answer.status, b"mine" in answer.body, b"theirs" in answer.body) == (200, True, False), path


@pytest.mark.parametrize("way", WAYS)
def test_known_streams_go_on_when_new_ones_are_left_out(server, logs, way):
    app = server[f"two streams {way}"]
    left_out = [send(app, way, "x", host).headers["X-Keepwire-Left-Out"] for host in "abcab"]
    assert left_out == [None, None, "max_streams=1", None, None]
    assert sorted(line["host"] for line in logs.wait_for(app, count=4)) == list("aabb")
    report = app.report()
    assert (report["active_streams"], report["examples"]["max_streams"]["name"]) == (2, '{"host":"c"}')
    assert (report["taken"]["log_lines"], report["stream_fields"]) == (4, [{"name": "host", "values": 3}])


SPELLINGS = [  # Of a stream field, as merging records can leave it. The first four crash VictoriaLogs.
    '"a.b":"N","a.b":"same"',
    '"a":{"b":"N"},"a.b":"same"',
    '"a":{"b":"N"},"a":{"b":"same"}',
    '"a":{"b":"N","\\u0062":"same"}',
    '"a":{"b":"N"},"a":{}',
    '"a":{"b":"N"}',
    '"a.b":N',
    '"_stream":"{n=\\"N\\"}","n":"N"',
]


@pytest.mark.parametrize(
    "query", ["_stream_fields=a.b", "_stream_fields=a.b,a,_msg", "", "_stream_fields=n&ignore_fields=n"]
)
def test_the_store_has_no_stream_that_was_not_counted(app, logs, query):
    lines = [f'{{"_msg":"N",{each}}}'.replace("N", str(n)) for n, each in enumerate(SPELLINGS * 3, 1)]
    assert app.post(f"{LINES}?{query}", "\n".join(lines).encode()).headers["X-Keepwire-Left-Out"] is None
    streams = {line["_stream"] for line in logs.wait_for(app, count=len(lines))}
    assert len(streams) <= app.report()["active_streams"] < len(lines)


def test_extra_fields_and_events_names_make_streams_that_count(app, logs):
    for zone in "ab":
        app.post(f"{LINES}?_stream_fields=zone&extra_fields=zone=x,zone={zone}", json_line("x", zone="own"))
    app.post("/v1/logs", otlp_logs({"event_name": "paid"}, {"event_name": "sent"}, host="a"), PROTOBUF)
    assert (
        len({line["_stream"] for line in logs.wait_for(app, count=4)}) == app.report()["active_streams"] == 4
    )


def test_fields_taken_for_the_message_or_the_time_make_no_uncounted_stream(app, logs):
    line = json_line("x", **dict.fromkeys("abc", round(time.time())))
    for taken in ("_msg_field=a", "_msg_field=b", "_time_field=c", "_time_field=a&_msg_field=c"):
        app.post(f"{LINES}?_stream_fields=a,b,c&{taken}", line)
    streams = {line["_stream"] for line in logs.wait_for(app, count=4)}
    assert len(streams) == app.report()["active_streams"] == 4


def test_a_number_and_a_text_that_describes_it_are_two_streams(app, logs):
    for value in ({"int_value": 1}, {"string_value": "int_value: 1"}):
        resource = {"attributes": [{"key": "n", "value": value}]}
        group = {"resource": resource, "scope_logs": [{"log_records": [{"body": {"string_value": "x"}}]}]}
        app.post("/v1/logs", ExportLogsServiceRequest(resource_logs=[group]).SerializeToString(), PROTOBUF)
    streams = {line["_stream"] for line in logs.wait_for(app, count=2)}
    assert len(streams) == app.report()["active_streams"] == 2


@pytest.mark.parametrize(("size", "left_out"), [(128, None), (129, "bad_labels=1")])
def test_a_label_whose_name_the_store_would_not_take_is_reported(app, logs, size, left_out):
    answer = app.post(LOKI, loki_json("x", **{"n" * size: "a"}), JSON)
    assert answer.headers["X-Keepwire-Left-Out"] == left_out
    assert left_out or logs.wait_for(app)


def test_a_record_without_a_scope_is_not_in_the_stream_of_an_unnamed_one(app, logs):
    records = {"log_records": [{"body": {"string_value": "x"}}]}
    group = {"scope_logs": [records, records | {"scope": {"version": "1"}}]}
    body = ExportLogsServiceRequest(resource_logs=[group]).SerializeToString()
    app.post("/v1/logs?_stream_fields=scope.name", body, PROTOBUF)
    assert (
        len({line["_stream"] for line in logs.wait_for(app, count=2)}) == app.report()["active_streams"] == 2
    )


def test_a_stream_with_one_field_twice_is_left_out_and_the_store_lives(app, logs):
    twice = otlp_logs({"attributes": attributes(host="b")}, "fine", host="a")
    answer = app.post("/v1/logs" + BY_HOST, twice, PROTOBUF)
    assert ExportLogsServiceResponse.FromString(answer.body).partial_success.rejected_log_records == 1
    labels = loki_protobuf("x", a="1", b="2").replace(b'b="2"', b'a="2"')
    assert app.post(LOKI, snappy(labels), PROTOBUF).headers["X-Keepwire-Left-Out"] == "bad_labels=1"
    assert [line["_msg"] for line in logs.wait_for(app)] == ["fine"]


def test_exported_lines_come_back_in_their_streams(app, other, logs):
    send(app, "lines", "x", "a")
    (line,) = logs.wait_for(app)
    other.post(LINES, json.dumps(line).encode())
    assert logs.wait_for(other)[0]["_stream"] == line["_stream"] == '{host="a"}'


@pytest.mark.parametrize("way", ["lines", "array", "bulk", "loki json", "otlp json"])
def test_half_an_emoji_does_not_lose_the_line(app, logs, way):
    path, headers, body = WAYS[way]
    halves = body("cut @ \\ud83d", "a").replace(b"@", rb"\ud83d \ude00 \ud83d\ude00")
    assert app.post(path, halves, headers).headers["X-Keepwire-Left-Out"] is None
    assert logs.wait_for(app)[0]["_msg"] == "cut \ufffd \ufffd 😀 \\ud83d"


def test_lines_that_the_store_would_skip_are_kept_or_reported(app, logs):
    wide = json_line("wide", nested=dict.fromkeys(map(str, range(1001)), 1))
    body = (
        b'{"_msg":"latin","caf\xe9":1}\n'
        + json_line("late", _time="29/Dec/2026:08:00:00")
        + b"[INFO] hello\n"
        + wide
        + json_line("unset", _time="0001-01-01T00:00:00Z")
    )
    assert app.post(LINES, body).headers["X-Keepwire-Left-Out"] == "bad_line=2"
    stored = {line["_msg"]: line for line in logs.wait_for(app, count=3)}
    assert stored["unset"]["unreadable_time"] == "0001-01-01T00:00:00Z"
    assert (stored["latin"]["caf\ufffd"], stored["late"]["unreadable_time"]) == ("1", "29/Dec/2026:08:00:00")
    assert app.report()["examples"]["bad_line"]["name"] == "line 3: [INFO] hello"


@pytest.mark.parametrize("header", ["VL-Stream-Fields", "VL-Ignore-Fields", "VL-Extra-Fields"])
def test_an_option_that_is_not_utf_8_is_the_agents_mistake(app, header):
    answer = app.post(LINES, json_line("x"), {header: "caf\xe9=1"})
    assert (answer.status, answer.body) == (400, b"an option for logs must be in UTF-8\n")


def test_a_number_too_large_for_otlp_is_the_agents_mistake(app):
    body = {"resourceLogs": [{"scopeLogs": [{"logRecords": [{"body": {"doubleValue": 10**400}}]}]}]}
    assert app.post("/v1/logs", json.dumps(body).encode(), JSON).cause == "corrupt"


def test_a_broken_array_is_refused_with_the_place_of_its_fault(app):
    answer = app.post(LINES, b'[\n{"_msg":"a","n":NaN},\n{"_msg":"b"}\n]\n')
    assert (answer.status, b"(byte 18)" in answer.body) == (400, True)


def test_a_bad_entry_in_lokis_json_loses_only_itself(app, logs):
    now = time.time_ns()
    values = [
        [str(now), "a", {"trace": "7"}],
        ["soon", "b"],
        ["9" * 19, "b"],
        [10**19, "b"],
        [now, "c"],
        ["1"],
    ]
    answer = app.post(LOKI, json.dumps({"streams": [{"stream": {"n": 1}, "values": values}]}).encode(), JSON)
    assert (answer.status, answer.headers["X-Keepwire-Left-Out"]) == (204, "bad_line=4")
    assert {line["_msg"]: line.get("trace") for line in logs.wait_for(app, count=2)} == {"a": "7", "c": None}


def test_a_bulk_is_answered_item_by_item_as_vector_reads_it(server, logs):
    app = server["one stream"]
    body = (
        bulk("a", host="a")
        + b'{"delete":{"_id":"1"}}\n{"index":{}}\nnot json\n'
        + bulk("b", host="b")
        + bulk("c", host="a")
    )
    answer = app.post("/_bulk" + BY_HOST, zstd(body), {"Content-Encoding": "zstd"})
    assert answer.status == 200 and b'"errors":true' in answer.body
    items = [
        (action, each["status"], each.get("error", {}).get("type"))
        for item in answer.json()["items"]
        for action, each in item.items()
    ]
    assert items == [
        ("create", 201, None),
        ("delete", 400, "bad_action"),
        ("index", 400, "bad_line"),
        ("create", 400, "max_streams"),
        ("create", 201, None),
    ]
    assert {line["_msg"] for line in logs.wait_for(app, count=2)} == {"a", "c"}
    assert app.post("/_bulk" + BY_HOST, bulk("d", host="a")).json()["errors"] is False


@pytest.mark.parametrize("base", ["", "/insert/elasticsearch"])
def test_what_agents_ask_first_is_answered(app, base):
    greeting = app.get(f"{base}/")
    assert (greeting.json()["version"]["number"][:2], greeting.headers["X-Elastic-Product"]) == (
        "8.",
        "Elasticsearch",
    )
    assert app.get(f"{base}/_license").json()["license"]["status"] == "active"
    for path in ("_cluster/health", "_cat/health", "_index_template/filebeat-8", "_ilm/policy/filebeat"):
        assert app.get(f"{base}/{path}").status == 200
        assert app.with_token("wrong").get(f"{base}/{path}").status == 401
    assert (app.get("/ready").status, app.head(LINES).status, app.get(f"{base}/_search").status) == (
        200,
        200,
        404,
    )


@pytest.mark.parametrize(
    ("query", "more", "found"),
    [
        ("_time:90d", {}, "may be 768 h"),
        ("_time:90d", {"end": "now"}, "may be 768 h"),
        ("_time:10d offset 35d", {}, "give start and end"),
        ("_time:>35d", {}, "give start and end"),
        ("*", {"start": "90d"}, "may be 768 h"),
        ("_time:32d", {}, ["new"]),
        ('"_time:90d" or new', {}, ["new"]),
        ("*", {"start": "45d", "end": "35d"}, ["old"]),
    ],
)
def test_a_range_that_is_too_long_is_refused_and_never_cut_short(app, logs, query, more, found):
    app.post(
        LINES, json_line("new", _time=time.time() - 60) + json_line("old", _time=time.time() - 40 * 86400)
    )
    logs.wait_for(app, count=2)
    if isinstance(found, list):
        assert [line["_msg"] for line in read(app, query, **more)] == found
        return
    for path, pipe in ((QUERY, ""), ("/select/logsql/stats_query", " | count()")):
        answer = app.read(path, {"query": query + pipe, **more})
        assert (answer.status, answer.cause, found in answer.json()["error"]) == (400, "query_range", True)


def tail(stack, app, token=None):
    connection = http.client.HTTPConnection(app.address, timeout=PATIENCE)
    stack.callback(connection.close)
    path = f"/select/logsql/tail?{urlencode({'query': '*', 'offset': '0s', 'start_offset': '1m'})}"
    connection.request("GET", path, headers={"Authorization": f"Bearer {token or f'read-{app.id}'}"})
    return stack.enter_context(connection.getresponse())


def test_a_tail_shows_its_own_lines_as_they_come_and_leaves_room_for_queries(server, other, logs, stack):
    app = server["one tail"]
    with stack:
        lines = tail(stack, app)
        for text in ("first", "second"):
            send(other, "lines", "theirs", "a")
            send(app, "lines", text, "a")
            logs.flush()
            assert json.loads(lines.readline())["_msg"] == text
        assert (tail(stack, app).status, len(read(app))) == (429, 2)
    wait_until(lambda: tail(stack, app).status == 200)
    assert app.read("/select/logsql/tail", {"query": "*", "start_offset": "90d"}).cause == "query_range"


def test_a_tail_ends_with_its_token(server, operator, stack):
    app_id = ok(operator.post("apps", json={}))["id"]
    token = ok(operator.post(f"apps/{app_id}/tokens", json={"kind": "read"}))
    lines = tail(stack, Client(server, app_id), token["token"])
    ok(operator.delete(f"apps/{app_id}/tokens/{token['id']}"))
    assert (lines.status, lines.read()) == (200, b"")


def test_a_deleted_apps_data_is_purged_and_nobody_elses(server, operator, other, logs, victoria, store):
    def create(**given):
        app_id = ok(operator.post("apps", json=given))["id"]
        return Client(server, app_id, ok(operator.post(f"apps/{app_id}/tokens"))["token"])

    app = create()
    for client in (app, other):
        send(client, "lines", "x", "a")
        client.write(series("up"))
        assert logs.wait_for(client) and victoria.wait_for(client.selector)
    assert refusal(operator.delete(f"intake/apps/{app.id}")) == (409, "conflict")
    assert refusal(operator.delete("intake/apps/never")) == (404, "not_found")
    ok(operator.delete(f"apps/{app.id}"))
    successor = create(id=app.id)
    successor.write(series("successors"))
    victoria.wait_for("successors")

    purged = ok(operator.delete(f"intake/apps/{app.id}"))
    outcomes = {each["signal"]: each["outcome"] for each in purged["backends"]}
    assert (purged["complete"], outcomes) == (
        False,
        {"metrics": "deleted", "logs": "started", "traces": "kept"},
    )
    wait_until(lambda: not logs.stored(app) and not victoria.export(app.selector))
    assert logs.stored(other) and victoria.export(other.selector) and victoria.export("successors")


def test_rsyslog_writes_with_the_settings_that_the_console_gives(app, logs, tmp_path):
    port = free_port()
    listener = f'module(load="imtcp")\ninput(type="imtcp" address="127.0.0.1" port="{port}")\n'
    (tmp_path / "rsyslog.conf").write_text(listener + snippet(app, "rsyslog"))
    command = [require("rsyslogd"), "-n", "-f", tmp_path / "rsyslog.conf", "-i", tmp_path / "pid"]
    with programs.running(command, port), socket.create_connection(("127.0.0.1", port)) as sock:
        sock.sendall(b"".join(b'<11>1 - db1 cron - - - job "%d" failed\n' % n for n in range(300)))
        lines = logs.wait_for(app, "failed", 300)
    assert sorted(line["_msg"] for line in lines) == sorted(f'job "{n}" failed' for n in range(300))
    assert {(line["_stream"], line["level"]) for line in lines} == {('{host="db1",program="cron"}', "err")}
    assert app.report()["refusals"] == {}


def test_nodes_sdk_sends_all_three_signals_in_json(app, logs, victoria, store, name):
    variables = dict(line.split("=", 1) for line in snippet(app, "OpenTelemetry SDKs").splitlines())
    command = [require("node"), ROOT / "tests/sdks/node/telemetry.cjs", f"m{name}"]
    trace_id = subprocess.check_output(
        command, env=os.environ | variables, text=True, timeout=PATIENCE
    ).strip()
    assert [(line["_msg"], line["order"]) for line in logs.wait_for(app)] == [(f"m{name} \ufffd", "7")]
    assert victoria.wait_for(f"m{name}_sum")[0]["values"] == [7]
    assert [(span.name, span.trace_id.hex()) for span in store.stored["traces", app.place]] == [
        (f"m{name}", trace_id)
    ]


def test_the_collector_relays_all_three_signals(app, logs, victoria, store, name):
    with collector(snippet(app, "OpenTelemetry Collector")) as address:
        for signal in ("logs", "metrics", "traces"):
            programs.export(app.through(address).with_token("none"), signal, f"m{name}")
        assert logs.wait_for(app)[0]["_msg"] == f"m{name}"
        assert victoria.wait_for(f"m{name}_sum{app.selector}")[0]["values"] == [7]
        assert wait_until(lambda: store.stored["traces", app.place])[0].name == f"m{name}"
    assert app.report()["refusals"] == {}


def test_pythons_sdk_sends_logs(app, logs):
    programs.export(app, "logs", "hello")
    assert logs.wait_for(app)[0]["_msg"] == "hello"
