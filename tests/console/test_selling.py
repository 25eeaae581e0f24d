"""Invitations, plans' defaults, and what the operator is told."""

import asyncio
import hmac
import json
import re
import time
from datetime import UTC, datetime, timedelta

import pytest
from aiohttp import web

from keepwire.tenants import invitations, operator_events, usage
from keepwire.tenants.meter import MESSAGES, Sheet, day_of
from keepwire.tenants.standing import Live
from keepwire.tools.console.operator_webhooks import send_next
from tests.console.support import PASSWORD, Console, client_of, ok, refusal
from tests.support.api import App
from tests.support.server import ADMIN_TOKEN
from tests.support.services import ROOT
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

SECRET = "the secret of the operator's webhook"
BILLING = "https://billing.test/?account={account}"


def day(offset):
    return str(datetime.now(UTC).date() + timedelta(offset))


class Billing:
    """The operator's receiver, which checks each signature."""

    def __init__(self):
        self.status, self.calls, self.raw = 200, [], []

    async def handle(self, request):
        body, signature = await request.read(), request.headers["X-Keepwire-Signature"]
        assert signature == hmac.digest(SECRET.encode(), body, "sha256").hex()
        self.calls.append(json.loads(body))
        self.raw.append((body, signature))
        return web.Response(status=self.status)

    @property
    def names(self):
        return [call["name"] for call in self.calls]


@pytest.fixture
async def billing():
    billing = Billing()
    runner = web.ServerRunner(web.Server(billing.handle), shutdown_timeout=0.01)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}/"
    billing.settings = {"operator_webhook": url, "operator_webhook_secret": SECRET, "billing_url": BILLING}
    yield billing
    await runner.cleanup()


@pytest.fixture
def selling(tmp_path, billing):
    with Console(tmp_path, **billing.settings) as console:
        yield console


async def look(console):
    """One run of each periodic job."""
    await console.monitor.watch.step()
    while await send_next(console.services.settings, console.monitor.watch.operator.queue):
        pass


def use(console, amount, app="1", metric=MESSAGES):
    lines = [((metric, "acme", app), amount)]
    usage.record(console.services.registry.store, Sheet(day_of(time.time()), "run", lines), lines)


async def test_a_quota_is_told_once_at_80_and_at_100_percent_and_again_under_a_new_limit(
    selling, billing, tmp_path
):
    operator = selling.operator
    ok(operator.post("plans", json={"name": "small", "messages_per_day": 100}))
    ok(
        operator.post(
            "accounts", json={"name": "acme", "plan": "small", "contact": "a@b.test", "metadata": {"id": 7}}
        )
    )
    with Console(tmp_path, **billing.settings) as another:
        for used, told in ((79, 0), (80, 1), (99, 1), (100, 2), (500, 2)):
            use(selling, used)
            await look(selling)
            await look(another)
            assert billing.names == ["quota.warning", "quota.spent"][:told]
    assert billing.calls[0]["quota"] == {"name": "messages_per_day", "used": 80, "limit": 100, "app": None}
    assert billing.calls[0]["account"] == {
        "name": "acme",
        "plan": "small",
        "contact": "a@b.test",
        "metadata": {"id": "7"},
        "state": "active",
        "expires": None,
        "grace_ends": None,
        "billing_url": "https://billing.test/?account=acme",
    }
    ok(operator.patch("plans/small", json={"messages_per_day": 600}))
    await look(selling)
    assert billing.names[2:] == ["quota.warning"]
    quota = {"name": "messages_per_day", "used": 500, "limit": 600, "app": None}
    (account,) = ok(operator.get("accounts"))
    assert account["usage"] == {"apps": 0, "connections": None, "today": {"messages": 500}, "quotas": [quota]}


async def test_an_expiry_is_told_as_it_nears_and_passes(selling, billing):
    ok(selling.operator.post("accounts", json={"name": "acme"}))
    for offset in (8, 6, -1, -9, -99):
        ok(selling.operator.patch("accounts/acme", json={"expires": day(offset)}))
        await look(selling)
        await look(selling)
    assert billing.names == ["account.expiring", "account.grace", "account.expired"]
    assert billing.calls[1]["account"]["grace_ends"] == f"{day(3)}T00:00:00Z"


async def test_a_failure_is_tried_again_for_days_and_then_by_hand(selling, billing):
    operator, queue = selling.operator, selling.monitor.watch.operator.queue
    ok(operator.post("accounts", json={"name": "acme", "expires": day(1)}))
    billing.status = 500
    await look(selling)
    times = [time.time() + 2]
    while delivery := queue.take(times[-1]):
        assert queue.take(times[-1]) is None  # Nor would another console get it.
        queue.settle(delivery, False, "HTTP 500", times[-1])
        times.append(times[-1] + operator_events.LONGEST_BACKOFF)
    assert times[-1] - times[0] == pytest.approx(operator_events.RETRY_FOR, rel=0.02)
    listed = ok(operator.get("operator-webhooks"))
    assert (listed["undelivered"], listed["deliveries"][0]["answer"]) == ({"failed": 1}, "HTTP 500")

    billing.status = 200
    ok(operator.post(f"operator-webhooks/{listed['deliveries'][0]['id']}/retry"))
    await look(selling)
    assert [call["id"] for call in billing.calls] == [listed["deliveries"][0]["id"]] * 2
    assert ok(operator.get("operator-webhooks"))["undelivered"] == {}


async def test_a_tenant_with_many_apps_cannot_flood_the_operator(selling, billing, monkeypatch):
    monkeypatch.setattr(operator_events, "MOST_A_DAY", 3)
    ok(selling.operator.post("accounts", json={"name": "acme", "expires": day(1)}))
    for app in "123":
        ok(selling.operator.post("apps", json={"id": app, "account": "acme", "samples_per_day": 10}))
        use(selling, 10, app, "samples")
    await look(selling)
    assert billing.names == ["quota.warning", "quota.spent", "quota.warning", "account.expiring"]
    assert billing.calls[2]["quota"] == {"name": "samples_per_day", "used": 10, "limit": 10, "app": "2"}
    assert selling.monitor.watch.operator.queue.left_out == 3


async def test_a_server_tells_of_real_use_shows_gauges_and_keeps_events_through_a_restart(
    serve, connect, billing
):
    plan = {"name": "small", "max_connections": 1, "messages_per_day": 2, "max_event_size": "1KB"}
    accounts = [{"name": "acme", "plan": "small", "expires": "2999-01-01"}]
    server = serve(
        {
            "plans": [plan],
            "accounts": accounts,
            "apps": [App.numbered(1).config(account="acme")],
            **billing.settings,
        }
    )
    billing.status = 503
    await connect(server)
    assert (await server.api().try_publish("a", data="x" * 1025)).cause == "event_too_large"
    await server.api().publish(["a", "b"])
    told = {"connections.full", "quota.warning", "quota.spent"}
    await eventually(lambda: set(billing.names) == told)
    metrics = server.console_get("/metrics")
    for series in (
        'quota_used{account="acme",app_id="",quota="max_connections"} 1.0',
        'quota_limit{account="acme",app_id="",quota="messages_per_day"} 2.0',
        'account_state{account="acme",state="active"} 1.0',
        'operator_webhooks{status="pending"}',
        'account_cut_off_timestamp_seconds{account="acme"} 324724',
    ):
        assert f"keepwire_{series}" in metrics
    await asyncio.to_thread(server.stop)
    billing.status, billing.calls = 200, []
    await asyncio.to_thread(server.start)
    with client_of(server.console_address, ADMIN_TOKEN) as operator:
        pending = ok(operator.get("operator-webhooks"))["deliveries"]
        for delivery in pending:  # Rather than wait out a back-off.
            ok(operator.post(f"operator-webhooks/{delivery['id']}/retry"))
    await eventually(lambda: set(billing.names) == told)
    assert len(pending) == 3


def test_a_peak_between_two_readings_is_told_by_its_refusal(selling):
    ok(selling.operator.post("plans", json={"name": "small", "max_connections": 5}))
    ok(selling.operator.post("accounts", json={"name": "acme", "plan": "small"}))
    ok(selling.operator.post("apps", json={"id": "1", "account": "acme"}))
    ((owner, standing),) = selling.monitor.watch.standings.read(0, Live({"1": 4})).items()
    for refused, names in (((), []), ([("1", "plan_connections")], ["connections.full"])):
        events = operator_events.events_of(owner, standing, refused, selling.services.settings, 0)
        assert [event.fields["name"] for event in events] == names


def accept(console, invitation, account="acme", password="a new password"):
    client = console.client()
    body = {"account": account, "secret": invitation["secret"], "password": password}
    return client, client.post("session/invitation", json=body)


def test_an_invitation_sets_a_password_once_and_ends_the_old_logins(console, operator):
    tenant, _ = console.tenant("acme"), console.add_account("other")
    replaced, invitation = (ok(operator.post("accounts/acme/invitation")) for _ in range(2))
    assert invitation["url"] == f"{operator.root}/#/invitation/acme/{invitation['secret']}"
    assert refusal(accept(console, replaced)[1]) == (401, "wrong_link")
    assert refusal(accept(console, invitation, "other")[1]) == (401, "wrong_link")
    assert refusal(console.client().post("session/link", json={"secret": invitation["secret"]}))[0] == 401
    assert refusal(accept(console, invitation, password="short")[1]) == (422, "invalid")
    ok(tenant.get("session"))

    assert ok(accept(console, invitation)[0].get("session"))["account"] == "acme"
    assert refusal(tenant.get("session"))[0] == refusal(accept(console, invitation)[1])[0] == 401
    assert console.services.registry.check_password("acme", "a new password")


@pytest.mark.parametrize("end", ["time", "password", "account"])
def test_an_invitation_ends_with(console, operator, monkeypatch, end):
    ok(operator.post("accounts", json={"name": "acme"}))
    monkeypatch.setattr(invitations, "SECONDS", -1 if end == "time" else 600)
    invitation = ok(operator.post("accounts/acme/invitation"))
    if end == "password":
        ok(operator.put("accounts/acme/password", json={"password": None}))
    if end == "account":
        ok(operator.delete("accounts/acme"))
        ok(operator.post("accounts", json={"name": "acme"}))
    assert refusal(accept(console, invitation)[1]) == (401, "wrong_link")


def test_an_account_is_made_with_its_password_or_not_at_all(console, operator):
    account = {"name": "acme", "metadata": {"note": "pays late"}}
    assert refusal(operator.post("accounts", json=account | {"password": "x" * 2000})) == (422, "invalid")
    assert ok(operator.get("accounts")) == []
    ok(operator.post("accounts", json=account | {"password": PASSWORD}))
    tenant = console.sign_in("acme")
    assert PASSWORD not in operator.get("actions").text
    assert not [path for path in ("accounts", "accounts/acme", "actions") if "late" in tenant.get(path).text]
    assert ok(tenant.get("accounts", params={"metadata": "note=pays late"})) == []


def test_a_plan_gives_new_apps_their_defaults_and_their_event_size(console, operator):
    defaults = {"max_presence_members": "1,000", "client_events": False, "watchlists": False}
    ok(operator.post("plans", json={"name": "large", "max_event_size": "1MB", "app_defaults": defaults}))
    app = ok(console.tenant("acme", plan="large").post("apps", json={"watchlists": True}))
    assert (app["max_presence_members"], app["client_events"], app["watchlists"]) == (1000, False, True)
    assert app["in_effect"]["max_event_size"] == 2**20
    for own, in_effect in (("2MB", 2**20), ("1KB", None)):
        changed = ok(operator.patch(f"apps/{app['id']}", json={"max_event_size": own}))
        assert changed["in_effect"].get("max_event_size") == in_effect
    assert refusal(operator.patch("plans/large", json={"app_defaults": {"secret": "shared"}})) == (
        422,
        "invalid",
    )


async def test_the_manuals_glue_takes_each_payment_once(selling, billing):
    glue, mails = {}, []
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/selling.md").read_text(), re.S)[1], glue)
    ok(selling.operator.post("plans", json={"name": "small"}))
    for payment in ("first", "first", "second", "second", "first"):
        glue["paid"](
            selling.operator, lambda *mail: mails.append(mail), payment, "cus_1", "a@b.test", "small", 2
        )
    (account,) = ok(selling.operator.get("accounts"))
    assert (account["plan"], account["expires"]) == ("small", day(4))
    ((_, text),) = set(mails)
    ok(accept(selling, {"secret": text.rpartition("/")[2]}, "a@b.test")[1])

    await look(selling)
    glue["keepwire_webhook"](SECRET, lambda *mail: mails.append(mail), *billing.raw[0])
    assert mails[-1] == ("a@b.test", "account.expiring: see https://billing.test/?account=a%40b.test")
    with pytest.raises(PermissionError):
        glue["keepwire_webhook"]("another secret", None, *billing.raw[0])
