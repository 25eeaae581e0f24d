import sqlite3
from contextlib import closing

import pytest

from keepwire.settings.server import Settings
from keepwire.tenants.errors import Conflict
from keepwire.tools.console import credentials as limits
from keepwire.tools.console.credentials import Credentials, console_link
from keepwire.tools.console.guard import MAX_BODY
from tests.console.support import PASSWORD, Console, ok, refusal
from tests.support.postgres import database_url, postgres  # noqa: F401

pytestmark = pytest.mark.slow

UNAUTHENTICATED = (401, "unauthenticated")


def attempt(client, account, password="wrong password", **headers):
    return client.post("session", json={"account": account, "password": password}, headers=headers)


def test_the_first_link_is_made_once_and_works_once(console):
    secret = console.services.credentials.first_link()
    browser = console.client()
    ok(browser.post("session/link", json={"secret": secret}))
    assert ok(browser.get("session"))["account"] is None
    assert refusal(console.client().post("session/link", json={"secret": secret})) == (401, "wrong_link")
    assert console.services.credentials.first_link() is None


def test_a_secret_works_only_as_what_it_was_made_for(console, operator):
    link = console.services.credentials.first_link()
    token = ok(operator.post("tokens", json={"name": "script"}))["token"]
    assert refusal(console.client(link).get("session")) == UNAUTHENTICATED
    assert refusal(console.client().post("session/link", json={"secret": token})) == (401, "wrong_link")


def test_links_and_logins_expire(console):
    now = 1000.0
    credentials = Credentials(console.services.registry, lambda: now)
    link, (_, login) = credentials.first_link(), credentials.issue("login", "here", None, 7200)
    now += limits.LINK_SECONDS
    assert not credentials.use_link(link)
    assert credentials.find("login", login)
    now += 3600
    assert not credentials.find("login", login)


def test_a_login_from_a_clock_far_ahead_does_not_last_until_then(console):
    ahead = Credentials(console.services.registry, lambda: 4e9)
    (_, login), (_, token) = (
        ahead.issue("login", "here", None, 60),
        ahead.issue("token", "script", None, None),
    )
    assert not console.services.credentials.find("login", login)
    assert console.services.credentials.find("token", token)


def test_a_new_login_pushes_out_the_oldest_but_a_token_is_refused(console, monkeypatch):
    monkeypatch.setattr(limits, "MOST_OF_A_KIND", 2)
    credentials = console.services.credentials
    logins = [credentials.issue("login", "here", None, 60)[1] for _ in range(3)]
    assert [bool(credentials.find("login", secret)) for secret in logins] == [False, True, True]
    for _ in range(2):
        credentials.issue("token", "script", None, None)
    with pytest.raises(Conflict, match="revoke one first"):
        credentials.issue("token", "script", None, None)


@pytest.mark.parametrize(
    ("address", "host"),
    [("0.0.0.0:1", "127.0.0.1:1"), (":::1", "[::1]:1"), ("[::1]:1", "[::1]:1"), ("10.0.0.5:1", "10.0.0.5:1")],
)
def test_a_link_names_an_address_that_a_browser_can_open(address, host):
    assert console_link(Settings(), address, "s") == f"http://{host}/#/link/s"


def test_the_store_holds_no_password_token_or_cookie(console, tmp_path):
    tenant = console.tenant("acme")
    token = ok(tenant.post("tokens", json={"name": "script"}))["token"]
    with closing(sqlite3.connect(tmp_path / "tenants.db")) as database:
        dump = "\n".join(database.iterdump())
    assert "$argon2id$" in dump
    assert not [secret for secret in (PASSWORD, token, tenant.cookies["keepwire_login"]) if secret in dump]


def test_the_cookie_is_kept_from_scripts_and_other_sites_and_behind_https_from_plain_http(console):
    console.add_account("acme")
    plain = attempt(console.client(), "acme", PASSWORD).headers["Set-Cookie"].lower()
    proxied = attempt(console.client(), "acme", PASSWORD, **{"X-Forwarded-Proto": "https"}).headers[
        "Set-Cookie"
    ]
    assert {"httponly", "samesite=strict"} <= set(plain.split("; "))
    assert "secure" not in plain.split("; ")
    assert "Secure" in proxied.split("; ")


def test_a_wrong_password_and_an_unknown_account_get_the_same_answer(console):
    console.add_account("acme")
    answers = [attempt(console.client(), name) for name in ("acme", "nobody", "", "\x00")]
    assert {(answer.status_code, answer.text) for answer in answers} == {(401, answers[0].text)}


def test_guessing_is_throttled_by_address_even_when_a_guess_is_right(console):
    console.add_account("acme")
    client = console.client()
    assert [attempt(client, "acme").status_code for _ in range(10)] == [401] * 10
    refused = attempt(client, "acme", PASSWORD)
    assert refusal(refused) == (429, "throttled")
    assert 0 < int(refused.headers["Retry-After"]) <= 60
    assert refusal(client.post("session/link", json={"secret": "x"})) == (429, "throttled")
    ok(attempt(client, "acme", PASSWORD, **{"X-Forwarded-For": "192.0.2.1"}))


def test_guessing_from_many_addresses_is_throttled_by_account(console):
    client = console.client()
    statuses = [attempt(client, "acme", **{"X-Forwarded-For": f"192.0.2.{n}"}).status_code for n in range(31)]
    assert statuses == [401] * 30 + [429]
    assert attempt(client, "other").status_code == 401


def test_the_addresses_of_one_ipv6_network_are_throttled_together(console):
    client = console.client()
    answers = [
        client.post("session/link", json={"secret": "x"}, headers={"X-Forwarded-For": f"2001:db8::{n}"})
        for n in range(11)
    ]
    assert [answer.status_code for answer in answers] == [401] * 10 + [429]


def test_another_sites_page_cannot_sign_a_browser_in(console):
    console.add_account("acme")
    for site in ("cross-site", "same-site"):
        assert refusal(attempt(console.client(), "acme", PASSWORD, **{"Sec-Fetch-Site": site})) == (
            403,
            "csrf",
        )


def test_signing_out_ends_the_login_on_the_server(console):
    tenant, copy = console.tenant("acme"), console.client()
    copy.cookies = dict(tenant.cookies)
    ok(copy.get("session"))
    ok(tenant.delete("session"))
    assert refusal(copy.get("session")) == UNAUTHENTICATED


def test_a_token_acts_as_its_account_until_it_is_revoked(console, operator):
    console.add_account("acme")
    made = ok(operator.post("tokens", json={"name": "script", "account": "acme", "days": 1}))
    script = console.client(made["token"])
    assert ok(script.post("apps", json={"name": "Chat"}))["account"] == "acme"
    assert made["expires"] - made["created"] == pytest.approx(86400)
    assert made["token"] not in operator.get("tokens").text + operator.get("actions").text
    ok(operator.delete(f"tokens/{made['id']}"))
    assert refusal(script.get("apps")) == UNAUTHENTICATED


def test_a_new_password_needs_the_current_one_and_ends_logins_and_tokens(console):
    tenant = console.tenant("acme")
    script = console.client(ok(tenant.post("tokens", json={"name": "script"}))["token"])
    ok(script.get("apps"))
    change = {"password": "another password", "current": "wrong"}
    assert refusal(tenant.put("accounts/acme/password", json=change)) == (403, "wrong_password")
    ok(tenant.put("accounts/acme/password", json=change | {"current": PASSWORD}))
    assert refusal(tenant.get("apps")) == refusal(script.get("apps")) == UNAUTHENTICATED
    ok(attempt(console.client(), "acme", "another password"))


def test_a_deleted_accounts_login_does_not_open_its_namesake(console, operator):
    tenant = console.tenant("acme")
    ok(operator.delete("accounts/acme"))
    ok(operator.post("accounts", json={"name": "acme"}))
    assert refusal(tenant.get("apps")) == UNAUTHENTICATED
    assert refusal(operator.post("tokens", json={"name": "x", "account": "acme"})) == (409, "conflict")


def test_every_answer_has_the_content_security_policy(console):
    client = console.client()
    for response in (client.get(client.root), client.get("apps"), client.get("absent")):
        policy = response.headers["Content-Security-Policy"]
        assert "default-src 'none'" in policy
        assert "frame-ancestors 'none'" in policy
        assert "unsafe" not in policy


def test_a_body_without_a_bound_is_refused(console):
    assert console.client().post("session", content=b" " * (MAX_BODY + 1)).status_code == 413
    assert console.client().post("session", content=iter([b" " * 30_000])).status_code == 401


def test_a_malformed_login_does_not_repeat_the_password(console):
    response = console.client().post("session", json={"password": PASSWORD})
    assert response.json()["error"] == "account: Field required"
    assert PASSWORD not in response.text


def test_logins_tokens_and_links_are_shared_through_postgresql(tmp_path, database_url):  # noqa: F811
    with (
        Console(tmp_path / "a", database=database_url) as a,
        Console(tmp_path / "b", database=database_url) as b,
    ):
        token = ok(a.tenant("acme").post("tokens", json={"name": "script"}))["token"]
        assert ok(b.client(token).get("session"))["account"] == "acme"
        ok(b.client().post("session/link", json={"secret": a.services.credentials.first_link()}))
        assert b.services.credentials.first_link() is None
        assert refusal(attempt(b.client(), "\x00")) == (401, "wrong_password")
        for path in ("apps", "usage", "actions"):
            assert b.operator.get(path, params={"account": "\x00"}).status_code < 500
