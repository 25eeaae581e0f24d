"""Queries, their limits, and every known way from one tenant into another's data."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import pytest

from keepwire.tools.intake.backends import failure
from tests.intake.formats import PATHS, PROTOBUF, gauge, otlp_metrics, series, snappy
from tests.intake.rig import IntakeServer
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

QUERY, LOGS, JAEGER = "/api/v1/query", "/select/logsql/query", "/select/jaeger/api"
HITS = "/select/logsql/hits"
EVERYTHING = '{__name__!=""}'


@pytest.fixture(scope="module")
def server(backends, victoria):
    apps = {
        "mine": {"id": "a=b & c"} | {"intake_tokens": ["write-odd"], "read_tokens": ["read-odd"]},
        "own": {},
        "other": {},
        "limited": {"max_queries": 2, "max_query_range": "1d"},
        "brief": {"max_queries": 1, "query_timeout": 0.3},
        "expired": {"account": "expired"},
    }
    with IntakeServer(
        backends, apps, {"accounts": [{"name": "expired", "expires": "2020-01-31"}]}, console=False
    ) as server:
        for name, word in (("own", "mine"), ("other", "theirs")):
            for path in PATHS[3:]:
                server[name].send(path, word)
            server[name].write(series(f"{word}_metric", **{f"{word}_label": f"{word}_value"}, job=word))
            victoria.wait_for(server[name].selector)
        yield server
        assert "a request failed" not in server.logs


@pytest.fixture
def own(server):
    return server["own"]


@pytest.fixture
def other(server):
    return server["other"]


def questions():
    now = time.time()
    return {
        QUERY: [("query", f"last_over_time({EVERYTHING}[1h])")],
        "/api/v1/query_range": [
            ("query", f"last_over_time({EVERYTHING}[1h])"),
            ("start", now - 600),
            ("end", now + 60),
            ("step", "30s"),
        ],
        "/api/v1/series": [("match[]", EVERYTHING)],
        "/api/v1/labels": [],
        "/api/v1/label/job/values": [],
        "/api/v1/label/__name__/values": [],
        "/api/v1/export": [("match[]", EVERYTHING)],
    }


@pytest.mark.parametrize("path", questions())
@pytest.mark.parametrize("place", ["url", "form"])
def test_a_query_sees_its_own_series_whatever_it_adds(own, other, path, place):
    for name, value in [
        ("nothing", "more"),
        ("extra_label", f"kw_tenant={other.id}"),
        ("extra_filters[]", other.selector),
        ("extra_filters", other.selector),
        ("match[]", other.selector),
    ]:
        parameters = [*questions()[path], (name, value)]
        if name == "match[]":
            parameters.append((name, EVERYTHING))
        answer = own.read(path, **{"parameters" if place == "url" else "form": parameters})
        assert answer.status == 200, answer
        assert b"mine" in answer.body and b"theirs" not in answer.body, name


def test_a_selector_for_another_tenant_finds_nothing(own, other):
    query = [("query", f"last_over_time({other.selector}[1h])")]
    assert len(other.read(QUERY, query).json()["data"]["result"]) == 1
    assert own.read(QUERY, query).json()["data"]["result"] == []


def test_an_id_with_odd_characters_is_a_tenant_like_any_other(server, victoria, store):
    app = server["mine"].with_token("write-odd")
    app.write(series("odd_metric"))
    assert victoria.wait_for("odd_metric")[0]["metric"]["kw_tenant"] == "a=b & c"
    answer = app.read("/api/v1/label/__name__/values", headers={"Authorization": "Bearer read-odd"})
    assert answer.json()["data"] == ["odd_metric"]
    app.send(PATHS[3], "odd")
    assert store.stored["logs", "4104698169:3412852023"] == [
        {"_msg": "odd"}
    ]  # Stored data depends on these numbers.


@pytest.mark.parametrize(
    "path",
    [
        "/api/v1/series/count",
        "/api/v1/status/top_queries",
        "/api/v1/status/active_queries",
        "/api/v1/status/metric_names_stats",
        "/metrics/find",
        "/metrics/index.json",
        "/tags",
        "/tags/job",
        "/api/v1/admin/tsdb/delete_series",
        "/snapshot/list",
        "/internal/force_flush",
        "/internal/select/query",
        "/debug/pprof/",
        "/metrics",
        "/flags",
        "/api/v1/import/native",
        "/api/v1/import/csv",
        "/api/v1/import",
        "/insert/multitenant/prometheus/api/v1/write",
        "/select/0/prometheus/api/v1/query",
        "/api/v1/query/../series/count",
        "/api/v1/label/..%2Fseries%2Fcount%3F/values",
        "/select/jaeger/api/traces/..%2F..%2F..%2F..%2Fmetrics",
        "/select/jaeger/api/traces/%2E%2E",
    ],
)
def test_a_path_that_is_not_listed_reaches_no_back_end(own, path):
    assert own.read(path)[0] == 404
    assert own.post(path, b"").cause == "not_found"


def test_a_write_token_cannot_read_and_nor_can_an_expired_tenant(server, own):
    assert own.get(f"{QUERY}?query=up").cause == "wrong_token"
    answer = server["expired"].read(QUERY, [("query", "up")])
    assert (answer.status, answer.json()["errorType"]) == (403, "plan_expired")


def test_no_write_lands_in_another_tenant(own, other, victoria, name):
    filler = {f"l{n:02}": n for n in range(29)}
    theirs = {"kw_tenant": other.id}
    assert own.left_out(series(f"a{name}", **theirs)) == "reserved_label=1"
    assert (
        own.left_out(series(f"a{name}", **theirs, **dict(list(filler.items())[:28]))) == "too_many_labels=1"
    )
    assert own.left_out(series(f"a{name}", **filler)) == "too_many_labels=1"
    text = own.post("/api/v1/import/prometheus", f'a{name}{{"kw_tenant"="{other.id}"}} 1'.encode())
    point = own.post("/v1/metrics", otlp_metrics(gauge(f"a{name}", **theirs)), PROTOBUF)
    resource = own.post("/v1/metrics", otlp_metrics(gauge(f"a{name}"), **theirs), PROTOBUF)
    assert {each.headers["X-Keepwire-Left-Out"] for each in (text, point, resource)} == {"reserved_label=1"}

    own.post(f"/api/v1/write?extra_label=kw_tenant={other.id}", snappy(series(f"b{name}")), PATHS[0].headers)
    own.write(series(f"c{name}", **dict(list(filler.items())[:28])))
    rows = victoria.wait_for(f'{{__name__=~".{name}"}}', 2)
    assert {row["metric"]["__name__"][0]: row["metric"]["kw_tenant"] for row in rows} == {
        "b": own.id,
        "c": own.id,
    }


def test_logs_and_traces_are_read_from_the_tokens_own_place(own, other, store):
    claim = {"AccountID": other.id, "ProjectID": "0", "Cookie": "a=b"}
    logs = own.read(LOGS, [("query", "*"), ("debug", "1"), ("AccountID", other.id)], headers=claim)
    assert {json.loads(line)["_msg"] for line in logs.body.splitlines()} == {"mine"}
    assert store.seen[-1].parameters.keys() == {"query", "start", "end", "timeout"}
    for path in ("services", "services/a%2Fb%20c/operations", "traces", f"traces/{'01' * 16}"):
        assert own.read(f"{JAEGER}/{path}", [("service", "x")], headers=claim).json() == {"data": ["mine"]}
    assert store.seen[-3].path == f"{JAEGER}/services/a/b c/operations"
    assert own.read(f"{JAEGER}/traces/ff").json() == {"data": []}
    store.failure = (
        404,
        '{"data":[],"errors":[{"code":404,"msg":"trace not found"}]}',
    )  # As Jaeger itself says.
    assert own.read(f"{JAEGER}/traces/ff")[0] == 404


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [
        (LOGS, "query", "options(ignore_global_time_filter=true) *"),
        (LOGS, "query", 'a:in(OPTIONS # why\n ("ignore_global_time_\\x66ilter"=true) * | fields a)'),
        (LOGS, "extra_filters", "a:in(b | fields a)"),
        (LOGS, "extra_stream_filters", '"a":in("b" | uniq by (a))'),
        (LOGS, "extra_filters", """'"' a:in(b | fields a) '"'"""),
        (LOGS, "extra_filters", '# "\n a:in(b | fields a) # "'),
        (f"{JAEGER}/traces", "limit", "-1"),
    ],
)
def test_a_query_that_would_crash_the_store_or_escape_its_limits_stays_here(own, store, path, name, value):
    answer = own.read(path, {"query": "*", "service": "a", name: value})
    assert (answer.status, answer.cause, store.seen) == (400, "bad_query", [])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("query", "OPTIONS getOptions() a:in(b | fields a)"),
        ("extra_filters", 'a:in("b", "c") d:~"(e|f)"'),
        ("extra_stream_filters", '{"a":["b|c"]}'),
        ("filter", "a"),
        ("ignore_pipes", "1"),
    ],
)
def test_harmless_filters_reach_the_store(own, store, name, value):
    assert own.read("/select/logsql/field_names", {"query": "*", name: value}).status == 200
    assert store.seen[-1].parameters[name] == [value]


@pytest.mark.parametrize(("asked", "sent"), [("", "100"), ("0", "100"), ("7", "7"), ("5000", "100")])
def test_hits_have_only_so_many_groups(own, store, asked, sent):
    own.read(HITS, {"query": "*", "step": "1d", "field": "_msg", "fields_limit": asked})
    assert store.seen[-1].parameters["fields_limit"] == [sent]


def test_a_mistake_in_a_query_is_explained_without_the_stores_addresses(own):
    answer = own.read(QUERY, [("query", "sum(")])
    assert (answer.status, answer.cause) == (400, "bad_query")
    assert "sum(" in answer.json()["error"]
    assert b"127.0.0.1" not in answer.body + own.read("/api/v1/export", [("match[]", "{")]).body


def test_a_query_cannot_make_the_store_seem_down(own):
    assert own.read(QUERY, [("query", "auth error")]).cause == "bad_query"


async def test_the_real_stores_400_for_a_wrong_address_counts_as_an_outage(victoria):
    async with aiohttp.request("POST", f"{victoria.url}/wrong/api/v1/write?extra_label=a%3Db") as answer:
        assert answer.status == 400
        assert (await failure(answer, "metrics", "backend_rejected")).cause == "backend_down"


def test_a_store_without_memory_to_spare_is_not_the_querys_fault(own, store):
    words = (
        "not enough memory for processing 9 data points across 3 time series; total available: 123456 bytes"
    )
    store.failure = 422, json.dumps({"error": f'cannot execute "up": {words}'}, separators=",:")
    answer = own.read(LOGS, {"query": "*"})
    assert (answer.status, answer.cause) == (429, "too_many_queries")
    assert b"123456" not in answer.body


@pytest.mark.parametrize(
    ("path", "parameters", "cause"),
    [
        ("/api/v1/query_range", {"query": "up", "start": 1e9, "end": 1e9 + 86400, "step": 600}, None),
        (
            "/api/v1/query_range",
            {"query": "up", "start": 1e9, "end": 1e9 + 86401, "step": 600},
            "query_range",
        ),
        ("/api/v1/labels", {"start": "2020-01-01T00:00:00Z"}, "query_range"),
        ("/api/v1/labels", {"start": "yesterday"}, "bad_query"),
        (QUERY, {"query": 'rate(up{a=~"[1y]"}[1h30m]) # [1y]'}, None),
        (QUERY, {"query": "rate(up[2d])"}, "query_range"),
        (QUERY, {"query": "rate(up[90000])"}, "query_range"),
        (QUERY, {"query": "rate(up[100i])", "step": "1h"}, "query_range"),
        (QUERY, {"query": "up", "step": "1y"}, "query_range"),
        (QUERY, {"query": "max_over_time(rate(up[20h])[20h:1h])"}, "query_range"),
        (QUERY, {"query": "WITH (w = 1y) rate(up[w])"}, "bad_query"),
        (LOGS, {"query": "*", "start": "23h"}, None),
        (LOGS, {"query": "*", "start": "25h"}, "query_range"),
        (HITS, {"query": "*", "step": "10000ms"}, None),
        (HITS, {"query": "*", "step": "1s"}, "query_range"),
        (HITS, {"query": "*", "step": "1ns"}, "bad_query"),
        ("/select/logsql/stats_query_range", {"query": "* | count()", "step": "1y"}, "query_range"),
        (f"{JAEGER}/traces", {"service": "a", "start": 10**15, "end": 10**15 + 3600 * 10**6}, None),
        (f"{JAEGER}/traces", {"service": "a", "start": 0}, "query_range"),
    ],
)
def test_a_query_may_reach_only_so_far(server, store, path, parameters, cause):
    answer = server["limited"].read(path, parameters)
    assert (answer.status, answer.cause) == (400 if cause else 200, cause)


@pytest.mark.parametrize("end", ["1700000000.5", "1700000000500", "2023-11-14T23:13:20.5+01:00"])
def test_a_query_without_a_start_gets_the_longest_range(server, store, end):
    server["limited"].read(LOGS, {"query": "*", "end": end})
    assert store.seen[-1].parameters["start"] == ["2023-11-13T22:13:20.500000000Z"]
    assert store.seen[-1].parameters["end"] == ["2023-11-14T22:13:20.500000000Z"]


def test_queries_beyond_the_apps_share_wait_while_others_run(server, own, store):
    store.open.clear()
    with ThreadPoolExecutor(6) as pool:
        answers = [pool.submit(server["limited"].read, LOGS, {"query": "*"}) for _ in range(5)]
        wait_until(lambda: len(store.seen) == 2)
        answers.append(pool.submit(own.read, LOGS, {"query": "*"}))
        wait_until(lambda: store.seen[-1].headers["AccountID"] == own.id)
        assert len(store.seen) == 3
        store.open.set()
    assert {answer.result().status for answer in answers} == {200}


def test_a_query_that_gets_no_turn_in_time_is_refused(server, store):
    store.open.clear()
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda _: server["brief"].read(LOGS, {"query": "*"}), range(8)))
    assert {(each.status, each.cause) for each in answers} == {
        (504, "query_timeout"),
        (429, "too_many_queries"),
    }


def test_a_slow_query_is_ended_and_gives_up_its_turn(server, store):
    store.open.clear()
    answer = server["brief"].read(LOGS, {"query": "*", "timeout": "1h"})
    assert (answer.status, answer.cause) == (504, "query_timeout")
    wait_until(lambda: store.seen)
    assert store.seen[-1].parameters["timeout"] == ["1s"]
    store.open.set()
    wait_until(lambda: server["brief"].read(LOGS, {"query": "*"}).status == 200)


def test_a_cluster_is_read_by_account_and_a_flag_that_mixes_tenants_closes_label_queries(
    start, store, mock_backends
):
    store.flags = 'flag{name="search.ignoreExtraFiltersAtLabelsAPI", value="true", is_set="true"} 1\n'
    app = start(mock_backends, {"app": {}})["app"]
    assert app.read(QUERY, {"query": "up"}).status == 200
    assert store.seen[-1].path == f"/select/{app.place}/prometheus/api/v1/query"
    assert app.read("/api/v1/labels").cause == "backend_down"
