"""Every route of the OpenAPI document, with values that fit its schema and values that do not."""

import json
import os
import re
from itertools import product
from urllib.parse import quote, urlencode

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keepwire.settings.tenancy import Account, App, ChannelRule, Plan, Webhook
from keepwire.tenants import schema as tables
from keepwire.tenants.catalog import Catalog
from keepwire.tenants.errors import Invalid
from keepwire.tenants.mending import mend
from keepwire.tenants.policy import AccountQuota, AppPolicy
from keepwire.tenants.standing import grace_end
from keepwire.webhooks.hooks import hooks_of
from tests.console.support import PASSWORD, client_of, ok
from tests.support.client import handshake
from tests.support.postgres import database_url, postgres  # noqa: F401
from tests.support.server import ADMIN_TOKEN, APP

pytestmark = pytest.mark.slow

EXAMPLES = int(os.environ.get("TEST_EXAMPLES", 25))  # For each route.
ODD_TEXTS = [
    *("", " ", ".", "\0", "a\0b", "\ud83d", "a\udc00", "😀", "\u202e", "%", "a/b", "²", "x" * 600, "*" * 9),
    *(
        "9" * 400,
        "9" * 5000,
        "9" * 400 + "MB",
        "9" * 19 + "GB",
        "1e999",
        "nan",
        "-1",
        "0",
        "36500d",
        "999999999/s",
    ),
    *("0001-01-01", "9999-12-31", "9999-12-31T23:59:59-23:00", "0001-01-01T00:00:00+23:00", "a=" + "9" * 400),
    *("http://[", "http://127.0.0.1:99999", "http://127.0.0.1:9/\0", "worker-0=" + "9" * 400, "(" * 400),
]
ODD_NUMBERS = [
    -1,
    0,
    2**31,
    2**63,
    2**64,
    10**19,
    10**400,
    -(10**400),
    0.5,
    1e308,
    float("inf"),
    float("nan"),
]
USUAL_TEXTS = [
    "acme",
    "small",
    "kept",
    "presence-room",
    "5",
    "10KB",
    "1h",
    "5/s",
    "http://127.0.0.1:9/",
    PASSWORD,
]

texts = st.sampled_from(ODD_TEXTS) | st.sampled_from(USUAL_TEXTS) | st.text(max_size=8)
numbers = st.sampled_from(ODD_NUMBERS) | st.integers(0, 100)
anything = st.recursive(
    st.none() | st.booleans() | numbers | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=4,
)


def draw_value(draw, schema, document):
    """Mostly of the schema's shape, so that an odd value gets past the checks on what is around it."""
    if "$ref" in schema:
        schema = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
    if draw(st.integers(0, 9)) == 9:
        return draw(anything)
    if "anyOf" in schema:
        return draw_value(draw, schema["anyOf"][0], document)
    if "enum" in schema:
        return draw(st.sampled_from(schema["enum"]))
    if properties := schema.get("properties"):
        names = [
            *schema.get("required", ()),
            *draw(st.lists(st.sampled_from(list(properties)), min_size=1, max_size=2)),
        ]
        return {name: draw_value(draw, properties[name], document) for name in names}
    if schema.get("type") == "array":
        return [draw_value(draw, schema["items"], document) for _ in range(draw(st.integers(1, 2)))]
    by_type = {"boolean": st.booleans(), "string": texts, "object": st.dictionaries(texts, texts, max_size=2)}
    return draw(by_type.get(schema.get("type"), numbers | texts))


def escaped(value):
    return quote(str(value), safe="", errors="surrogatepass").replace(".", "%2E")


def drive(clients, method, path, spec, document):
    """Returns the statuses that the route gave."""
    names = {"name": "small" if "/plans/" in path else "spare", "app_id": "1"}
    if method != "get" and not re.search("events|deliveries", path):
        names["app_id"] = "stored"
    statuses = set()

    @settings(max_examples=EXAMPLES * (4 if method == "patch" else 1))
    @given(st.data())
    def attempt(data):
        def segment(match):
            return (
                names[match[1]]
                if match[1] in names and data.draw(st.integers(0, 5)) < 5
                else escaped(data.draw(texts))
            )

        query = {
            each["name"]: draw_value(data.draw, each["schema"], document)
            for each in spec.get("parameters", ())
            if each["in"] == "query" and (each.get("required") or data.draw(st.booleans()))
        }
        headers = {
            each["name"]: escaped(data.draw(texts))
            for each in spec.get("parameters", ())
            if each["in"] == "header" and data.draw(st.integers(0, 5)) == 5
        }
        schema = spec.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema")
        body = schema and json.dumps(draw_value(data.draw, schema, document))
        client = clients[data.draw(st.sampled_from(list(clients)))]
        url = client.root + re.sub(r"{(\w+)}", segment, path) + "?" + urlencode(query, errors="surrogatepass")
        answer = client.request(
            method, url, content=body, headers=headers | {"Content-Type": "application/json"}
        )
        assert answer.status_code < 500, answer.text
        statuses.add(answer.status_code)

    attempt()
    return statuses


@pytest.mark.timeout(600)  # Well over a thousand requests, to a console that yields the processor.
@pytest.mark.parametrize("store", ["sqlite", "postgresql"])
def test_no_input_gives_a_server_error(serve, request, store):
    database = request.getfixturevalue("database_url") if store == "postgresql" else None
    app = APP.config(account="acme", channels=[{"match": "kept", "history": 5}])
    server = serve({"database": database, "accounts": [{"name": "acme"}], "apps": [app]})
    with client_of(server.console_address, ADMIN_TOKEN) as operator:
        ok(operator.put("accounts/acme/password", json={"password": PASSWORD}))
        token = ok(operator.post("tokens", json={"name": "tests", "account": "acme"}))["token"]
        ok(operator.post("plans", json={"name": "small"}))
        ok(operator.post("accounts", json={"name": "spare", "plan": "small"}))
        ok(operator.post("apps", json={"id": "stored", "account": "acme"}))
        document = ok(operator.get("openapi.json"))
        routes = [
            (method, path, spec) for path, item in document["paths"].items() for method, spec in item.items()
        ]
        # What has been stored is read back, and only then deleted.
        routes.sort(key=lambda route: {"get": 1, "delete": 2}.get(route[0], 0))
        with client_of(server.console_address, token) as tenant:
            statuses = [drive({"operator": operator, "tenant": tenant}, *route, document) for route in routes]
    assert sum(min(each) < 300 for each in statuses) > 0.6 * len(routes), "too few got past the checks"
    assert "Traceback" not in server.logs


@pytest.mark.parametrize(
    "model", [App, Account, Plan, ChannelRule, Webhook], ids=lambda model: model.__name__
)
def test_each_odd_value_in_each_setting_is_refused_or_can_be_used(model):
    """Chance would try few of these pairs. What is accepted must serve a worker, and an answer in JSON."""
    app = {"id": "1", "key": "k", "secret": "s"}
    kind, table, base, wrap = {
        App: (App, tables.apps, app, dict),
        Account: (Account, tables.accounts, {"name": "a", "expires": "9999-12-31"}, dict),
        Plan: (Plan, tables.plans, {"name": "p"}, dict),
        ChannelRule: (App, tables.apps, app, lambda row: {"channels": [{"match": "a"} | row]}),
        Webhook: (App, tables.apps, app, lambda row: {"webhooks": [{"url": "http://127.0.0.1:9/"} | row]}),
    }[model]
    catalog, values = Catalog(kind, table, ()), [*ODD_TEXTS, *ODD_NUMBERS, True, [], {}]
    values += [shape for value in values for shape in ([value], {"a": value}, {str(value): "a"})]
    for name, value in product(model.model_fields, values):
        try:
            entry, _ = catalog._validate({}, mend(kind, base | wrap({name: value})))
        except Invalid as refusal:
            json.dumps(refusal.problems)
            continue
        assert kind.load(entry.model_dump()) == entry, (name, value)
        assert all(abs(each) < 1e300 for each in vars(entry).values() if isinstance(each, int)), (name, value)
        terms = AccountQuota(entry if kind is Account else None, entry if kind is Plan else None)
        policy = AppPolicy(entry if kind is App else App(**app), terms, stored=True)
        assert policy.secrets(0) and policy.rule("a") and len(list(hooks_of(policy.settings))) <= 1
        assert kind is not Account or entry.expires is None or grace_end(entry)


async def test_nothing_that_clients_and_back_ends_send_breaks_a_look_at_their_app(
    serve, connect, open_socket
):
    server = serve(
        {"apps": [APP.config(channels=[{"match": "*", "history": 500}], allowed_origins=["a.test"])]}
    )
    with client_of(server.console_address, ADMIN_TOKEN) as operator:
        for number, value in enumerate([*ODD_TEXTS[:15], *ODD_NUMBERS]):
            ok(operator.get("apps/1/events"))
            client, user = await connect(server, headers={"Origin": "http://a.test"}), f"user-{number}"
            await client.send_signin(value)
            await client.send("pusher:subscribe", client.subscription("presence-a", value))
            await client.send("pusher:subscribe", client.subscription("presence-a", user, {"odd": value}))
            await client.send("pusher:subscribe", {"channel": value})
            await client.send(f"client-{value}", value, channel="presence-a")
            await client.send("client-odd", {"odd": value}, channel="presence-a")
            for name, data in ((value, "x"), ("odd", value), ("odd", json.dumps(value))):
                body = json.dumps({"name": name, "channel": "presence-a", "data": data}).encode()
                assert (await server.api().request("POST", "events", body)).status < 500
            stranger, odd = await open_socket(server), str(value).encode(errors="surrogatepass") + b"\xff"
            await stranger.write(handshake(APP, {"Origin": "ODD", "User-Agent": "ODD"}).replace(b"ODD", odd))
            await stranger.response()
            for path in ("events", "channels", "members", "history", "sockets", "trace", "slowest", "stats"):
                answer = operator.get(f"apps/1/{path}", params={"channel": "presence-a", "user": user})
                assert answer.status_code == 200, (path, value, answer.text)
    assert "keepwire_connections" in server.console_get("/metrics")
    assert "Traceback" not in server.logs
