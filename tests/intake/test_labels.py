"""Series that differ as they come must differ as they are stored."""

from functools import partial

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceRequest,
    ExportMetricsServiceResponse,
)
from prometheus_client import CollectorRegistry, Gauge, delete_from_gateway, push_to_gateway
from prometheus_client.exposition import basic_auth_handler

from tests.intake.formats import (
    JSON,
    PATHS,
    PROTOBUF,
    as_json,
    attributes,
    gauge,
    otlp_metrics,
    series,
    snappy,
)
from tests.intake.rig import IntakeServer

pytestmark = pytest.mark.slow

POD = """
    service.name service.version service.namespace service.instance.id deployment.environment.name
    k8s.namespace.name k8s.pod.name k8s.pod.uid k8s.node.name k8s.deployment.name k8s.replicaset.name
    k8s.container.name container.id host.name host.arch os.type os.description process.pid
    process.command_args process.executable.path process.runtime.name process.runtime.version
    telemetry.sdk.name telemetry.sdk.language telemetry.sdk.version telemetry.distro.name cloud.region
    team
""".split()  # noqa: SIM905
REQUEST = dict.fromkeys(
    (
        "http.request.method",
        "http.response.status_code",
        "http.route",
        "url.scheme",
        "network.protocol.version",
    ),
    "x",
)
HISTOGRAM = {
    "count": 3,
    "sum": 2,
    "bucket_counts": [1, 2],
    "explicit_bounds": [1],
    "attributes": attributes(**REQUEST),
}


@pytest.fixture(scope="module")
def server(backends):
    apps = {
        "plain": {},
        "dropping": {"drop_attributes": ["process.*", "scope.*", "url.scheme"]},
        "full": {"max_series": 4},
    }
    with IntakeServer(backends, apps, console=False) as server:
        yield server
        assert "a request failed" not in server.logs


@pytest.fixture
def app(server):
    return server["plain"]


@pytest.fixture
def metric(name):
    return f"m{name}"


def request(resource, *scopes):
    scoped = [{"scope": scope, "metrics": [metric]} for scope, metric in scopes]
    group = {"resource": {"attributes": attributes(**resource)}, "scope_metrics": scoped}
    return ExportMetricsServiceRequest(resource_metrics=[group]).SerializeToString()


def pod(size, **changes):
    return {name: f"a {name}" for name in POD[:size]} | changes


def counter(name, value):
    return {"name": name, "sum": {"data_points": [{"as_int": value}]}}


def histogram(name, *points):
    return {"name": name, "histogram": {"data_points": points or [HISTOGRAM]}}


def stored_whole(app, body):
    answer = app.post("/v1/metrics", body, PROTOBUF)
    return (answer.status, answer.body, answer.headers["X-Keepwire-Left-Out"]) == (200, b"", None)


@pytest.mark.parametrize("size", [0, 27, 28])
@pytest.mark.parametrize(
    "second",
    [{"name": "b"}, {"name": "a", "version": "2"}, {"name": "a", "attributes": attributes(pool="2")}],
    ids=["name", "version", "attribute"],
)
def test_two_scopes_counters_of_one_name_are_two_series(app, metric, victoria, size, second):
    assert stored_whole(
        app, request(pod(size), ({"name": "a"}, counter(metric, 1000)), (second, counter(metric, 3)))
    )
    assert sorted(row["values"] for row in victoria.wait_for(metric, 2)) == [[3], [1000]]


def test_resources_stay_apart_when_a_point_overrides_what_they_differ_in(app, metric, victoria):
    for host in "ab":
        assert stored_whole(app, otlp_metrics(gauge(metric, host="db"), host=host))
    assert {row["metric"]["resource.host"] for row in victoria.wait_for(f'{metric}{{host="db"}}', 2)} == {
        "a",
        "b",
    }


@pytest.mark.parametrize("size", [24, 28])
def test_a_pods_histogram_is_stored_and_what_does_not_fit_is_in_target_info(app, metric, victoria, size):
    for sdk in "12":  # The first attribute to be moved.
        resource = pod(size, **{"telemetry.sdk.language": sdk, "service.name": metric})
        assert stored_whole(app, request(resource, ({"name": "http", "version": "1"}, histogram(metric))))
    rows = [row["metric"] for row in victoria.wait_for(f'{{__name__=~"{metric}_.+"}}', 8)]
    for labels in rows:
        assert labels["kw_tenant"] == app.id
        assert {
            "service.name",
            "service.instance.id",
            "k8s.pod.name",
            "scope.name",
            *REQUEST,
        } <= labels.keys()
        (info,) = victoria.wait_for(f'target_info{{resource.id="{labels["resource.id"]}"}}')
        assert set(POD[:size]) <= labels.keys() | info["metric"].keys()


def test_a_series_that_just_fits_keeps_every_attribute(app, metric, victoria):
    assert stored_whole(app, request(pod(28), ({"name": "a"}, counter(metric, 1))))
    assert victoria.wait_for(metric)[0]["metric"] == pod(28) | {"__name__": metric, "kw_tenant": app.id}


def test_a_long_command_line_does_not_lose_the_processs_series(app, metric, victoria):
    assert stored_whole(app, otlp_metrics(gauge(metric), **{"process.command_args": "é" * 3000, "job": "a"}))
    assert victoria.wait_for(metric)[0]["metric"].keys() == {"__name__", "job", "resource.id", "kw_tenant"}


def test_a_tenant_can_drop_attributes(server, metric, victoria):
    app = server["dropping"]
    assert stored_whole(app, request(pod(24), ({"name": "http"}, histogram(metric))))
    kept = {name for name in (*POD[:24], *REQUEST) if not name.startswith(("process.", "url."))}
    assert victoria.wait_for(f"{metric}_sum")[0]["metric"].keys() == kept | {"__name__", "kw_tenant"}


def test_the_answer_counts_points_in_either_encoding(server):
    app, other, broken = server["full"], HISTOGRAM | {"attributes": []}, HISTOGRAM | {"explicit_bounds": []}
    body = otlp_metrics(histogram("h", HISTOGRAM, other, broken), gauge("g"))
    answer = app.post("/v1/metrics", body, PROTOBUF)
    assert answer.headers["X-Keepwire-Left-Out"] == "bad_point=1, max_series=5"
    assert ExportMetricsServiceResponse.FromString(answer.body).partial_success.rejected_data_points == 3
    success = app.post("/v1/metrics", as_json(body, ExportMetricsServiceRequest), JSON).json()[
        "partialSuccess"
    ]
    assert success["rejectedDataPoints"] == "3" and "max_series=5, such as h_count" in success["errorMessage"]
    assert app.report()["examples"]["bad_point"]["name"].startswith("h: a histogram must have")


@pytest.mark.parametrize("body", [b"[]", b"{", b'{"resourceMetrics":7}', b'{"resourceLogs":[{}]}'])
def test_json_that_holds_no_metrics_is_refused_in_json(app, body):
    answer = app.post("/v1/metrics", body, JSON)
    assert (answer.status, answer.json()["message"][:9]) == (400, "the body ")


@pytest.mark.parametrize("path", PATHS[:3], ids=lambda path: path.url)
def test_extra_labels_make_series_of_their_own(app, metric, victoria, path):
    for instance in "ab":
        app.post(
            f"{path.url}?extra_label=instance={instance}&extra_label=job=x=y", path.body(metric), path.headers
        )
    assert {row["metric"]["instance"] for row in victoria.wait_for(f'{metric}{{job="x=y"}}', 2)} == {"a", "b"}
    too_long = app.post(f"{path.url}?extra_label=a={'x' * 5000}", path.body(metric), path.headers)
    assert too_long.headers["X-Keepwire-Left-Out"] == "label_too_long=1"
    assert app.post(f"{path.url}?extra_label=a", path.body(metric), path.headers).cause == "corrupt"


def test_a_label_that_an_extra_one_replaces_still_tells_series_apart(app, metric, victoria):
    body = snappy(series(metric, job="a", value=1) + series(metric, job="b", value=2))
    app.post("/api/v1/write?extra_label=job=c", body, PATHS[0].headers)
    rows = victoria.wait_for(f'{metric}{{job="c"}}', 2)
    assert {row["metric"]["exported_job"]: row["values"] for row in rows} == {"a": [1], "b": [2]}


@pytest.mark.parametrize("base", ["", "/api/v1/import/prometheus"])
def test_the_pushgateways_own_client_pushes(app, metric, victoria, base):
    registry, url = CollectorRegistry(), f"http://{app.address}{base}"
    Gauge(metric, "Help", registry=registry).set(42)
    group = {"grouping_key": {"path": "/var/é", "empty": "", "instance": "db1"}}
    handler = partial(basic_auth_handler, username="any", password=app.token)
    push_to_gateway(url, "backup", registry, handler=handler, **group)
    delete_from_gateway(url, "backup", handler=handler, **group)
    (row,) = victoria.wait_for(metric)
    labels = {"job": "backup", "path": "/var/é", "instance": "db1"}
    assert (row["metric"], row["values"]) == (labels | {"__name__": metric, "kw_tenant": app.id}, [42])


@pytest.mark.parametrize(
    ("path", "data"),
    [
        ("/api/v1/metadata", {}),
        ("/api/v1/rules", {"groups": []}),
        ("/api/v1/query_exemplars", []),
        ("/select/jaeger/api/dependencies", []),
    ],
)
def test_grafanas_other_calls_get_an_empty_answer(app, store, path, data):
    assert app.read(path).json()["data"] == app.read(path, form={"query": "up"}).json()["data"] == data
    assert (app.get(path).status, store.seen) == (403, [])
