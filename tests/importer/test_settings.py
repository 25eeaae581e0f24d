import json
import re
import tomllib

import pytest

from keepwire.settings.sources import load
from tests.importer.reports import SAMPLES, has, left_out, results

pytestmark = pytest.mark.slow

UNLIMITED_IN_SOCKUDO = (
    "max_presence_members_per_channel",
    "max_presence_member_size_in_kb",
    "max_event_payload_in_kb",
    "max_event_batch_size",
)


def test_soketis_json(keepwire, tmp_path):
    report = keepwire.json("import", SAMPLES / "soketi.json", "--write-config", tmp_path / "keepwire.toml")
    hook = {
        "url": "http://laravel/hooks",
        "events": ["member_added", "member_removed"],
        "channels": ["presence-*"],
        "headers": {"X-Team_Name": "shop"},
        "batch": False,
    }
    has(
        keepwire,
        "1001",
        key="shopkey",
        secret="shopsecret",
        enabled=True,
        client_events=True,
        webhooks=[hook],
    )
    has(keepwire, "1001", max_connections=500, publish_rate="50/s", read_rate=None, frame_rate="100/s")
    has(keepwire, "1001", max_event_size=512, max_presence_members=250, auth_deadline=5)
    has(keepwire, "007", enabled=False, client_events=False, max_connections=None, auth_deadline=None)
    assert left_out(report) == {
        ("1001", "maxChannelNameLength"),
        ("1001", "webhooks[1]"),
        ("1001", "webhook to laravel"),
        (None, "ssl.certPath"),
    }
    settings = load(tmp_path / "keepwire.toml", environ={})
    assert (settings.host, settings.port, settings.redis) == ("0.0.0.0", 6002, "redis://:p%40ss@cache:6379/0")
    assert report["server"]["redis"] == "redis://:PASSWORD@cache:6379/0"


def test_soketis_variables_beat_its_file_whatever_their_order(keepwire, write):
    variables = write(
        ".env",
        "SOKETI_DEFAULT_APP_SECRET=1e3\nSOKETI_DEFAULT_APP_MAX_CONNS=7\nSOKETI_DEFAULT_APP_KEY=\n"
        "SOKETI_DEFAULT_APP_MAX_BACKEND_EVENTS_PER_SEC=9\nSOKETI_PORT=7000\nSOKETI_WEBHOOKS_BATCHING=1\n"
        """SOKETI_DEFAULT_APP_WEBHOOKS=[{"url": "https://a.example/", "event_types": ["cache_missed"]}]\n"""
        "SOKETI_QUEUE_DRIVER=sqs\n",
    )
    report = keepwire.json("import", variables, SAMPLES / "soketi.json")
    has(keepwire, "1001", key="shopkey", secret="1e3", max_connections=7, publish_rate="9/s")
    (hook,) = keepwire.json("apps", "show", "1001")["webhooks"]
    assert (hook["events"], hook["batch"]) == (["cache_miss"], True)
    assert report["server"]["port"] == 7000
    assert (None, "SOKETI_QUEUE_DRIVER") in left_out(report)


@pytest.mark.parametrize("as_json", [False, True])
def test_sockudos_file(keepwire, write, as_json):
    path = SAMPLES / "sockudo.toml"
    path = write("config.json", json.dumps(tomllib.loads(path.read_text()))) if as_json else path
    report = keepwire.json("import", path, write(".env", "SHOP_SECRET=from-variable"))
    has(keepwire, "shop", secret="from-variable", max_connections=2000, frame_rate="90/min", frame_burst=90)
    has(keepwire, "shop", allowed_origins=["https://shop.example", "*.shop.example"], watchlists=False)
    has(keepwire, "shop", subscription_count=True, client_events=True)
    has(keepwire, "old", enabled=False, max_connections=10, allowed_origins=[])
    assert report["server"] == {"host": "127.0.0.1", "port": 7001}
    assert left_out(report) == {
        ("shop", "connection_recovery.enabled"),
        ("shop", "webhooks[0].filter.channel_pattern"),
        (None, "push.fcm_enabled"),
    } | {(app, size) for app in ("shop", "old") for size in UNLIMITED_IN_SOCKUDO}


def test_sockudos_variables_replace_its_files_apps_and_bring_their_defaults(keepwire, write):
    names = {
        "ID": "v",
        "KEY": "k",
        "SECRET": "s",
        "ALLOWED_ORIGINS": "a.example, b.example",
        "MAX_EVENT_BATCH_SIZE": 3,
    }
    text = "".join(f"SOCKUDO_DEFAULT_APP_{name}={value}\n" for name, value in names.items())
    report = keepwire.json(
        "import", SAMPLES / "sockudo.toml", write(".env", f"{text}PORT=9\nQUEUE_DRIVER=sqs")
    )
    assert results(report) == {"v": "created"}
    has(
        keepwire,
        "v",
        enabled=True,
        max_connections=100,
        max_batch=3,
        allowed_origins=["a.example", "b.example"],
    )
    assert {("v", "max_connections"), (None, "app_manager.array.apps"), (None, "QUEUE_DRIVER")} <= left_out(
        report
    )
    assert report["server"]["port"] == 9


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r")]
)
def test_reverbs_variables_however_they_were_saved(keepwire, write, encoding, newline):
    text = (SAMPLES / "laravel.env").read_text("utf-8").replace("\n", newline)
    report = keepwire.json("import", write(".env.production", text.encode(encoding)))
    assert results(report) == {"012345": "created"}
    has(keepwire, "012345", key="reverbkey", secret="s3cret #with $igns", client_events=True)
    has(keepwire, "012345", max_connections=300, frame_rate="21600/h", frame_burst=60)
    assert report["server"] == {"host": "0.0.0.0", "port": 8080, "redis": "redis://127.0.0.1:6379/0"}
    assert left_out(report) == {("012345", "allowed_origins"), (None, "REVERB_HOST")}


def test_laravels_pusher_variables_are_one_app_with_the_soketi_that_repeats_them(keepwire, write):
    text = "APP_NAME=x\nPUSHER_APP_ID=1\nPUSHER_APP_KEY=k\nPUSHER_APP_SECRET='${literal'\n"
    assert results(keepwire.json("import", write(".env", text), "--dry-run")) == {"1": "created"}
    text += "".join(f"SOKETI_DEFAULT_APP_{name}=${{PUSHER_APP_{name}}}\n" for name in ("ID", "KEY", "SECRET"))
    assert len(keepwire.json("import", write(".env", text + "SOKETI_DEFAULT_APP_MAX_CONNS=4"))["apps"]) == 1
    has(keepwire, "1", secret="${literal", max_connections=4)


def test_a_dry_run_reports_the_same_and_changes_nothing(keepwire, tmp_path):
    config = tmp_path / "keepwire.toml"
    assert "dry run" in keepwire("import", SAMPLES / "soketi.json", "--dry-run", "--write-config", config)
    assert not keepwire.data_dir.exists() and not config.exists()
    keepwire("plans", "create", "one", "max_apps=1")
    keepwire("accounts", "create", "acme", "plan=one")
    command = "import", SAMPLES / "soketi.json", "--account", "acme"
    rehearsal = keepwire.json(*command, "--dry-run", status=1)
    assert keepwire.json("apps", "list") == []
    assert keepwire.json(*command, status=1) == rehearsal | {"dry_run": False}
    assert results(rehearsal) == {"1001": "created", "007": "refused"}


def test_a_repeat_changes_nothing_unless_told_to_overwrite(keepwire):
    command = "import", SAMPLES / "soketi.json"
    assert "shopsecret" not in keepwire(*command)
    assert set(results(keepwire.json(*command)).values()) == {"unchanged"}
    rotated = keepwire.json("apps", "rotate", "1001")["secret"]
    keepwire("apps", "set", "1001", "name=Shop")
    assert results(keepwire.json(*command)) == {"1001": "kept", "007": "unchanged"}
    has(keepwire, "1001", secret=rotated)
    assert results(keepwire.json(*command, "--overwrite"))["1001"] == "updated"
    has(keepwire, "1001", secret="shopsecret", name="Shop")


def test_an_existing_settings_file_is_never_replaced(keepwire, write):
    config = write("keepwire.toml", "port = 1")
    assert "already exists" in keepwire.fails("import", SAMPLES / "soketi.json", "--write-config", config)
    assert config.read_text() == "port = 1"


def test_a_bad_app_is_refused_by_name_and_the_others_come_over(keepwire, write):
    def app(name, **fields):
        return {"AppId": name, "AppKey": f"key{name}", "AppSecret": "s"} | fields

    rows = [
        app("good", MaxConnections=3),
        app("good", AppKey="other"),
        app("twin", AppKey="keygood"),
        app("hook", Webhooks='[{"url": "example.com", "event_types": ["client_event"]}]'),
        app("lone", Webhooks={"url": "https://example.com/"}),
        app("count", MaxConnections="lots"),
        app("flag", Enabled="perhaps"),
        app("unset", AppSecret="${NOT_SET_ANYWHERE}"),
        app("bare", AppSecret=""),
    ]
    report = keepwire.json("import", write("apps.json", json.dumps(rows)), status=1)
    assert {app["id"]: app["detail"] for app in report["apps"] if app["result"] == "refused"} == {
        "good": "an earlier app among the sources has this id",
        "twin": 'another app has the key "keygood"',
        "hook": "webhooks[0].url: expected a URL that starts with http:// or https://",
        "lone": "webhooks: expected a list",
        "count": "MaxConnections: expected a number, got 'lots'",
        "flag": "Enabled: expected true or false, got 'perhaps'",
        "unset": "AppSecret refers to NOT_SET_ANYWHERE, which is not set",
        "bare": "secret is missing",
    }
    assert [app["id"] for app in keepwire.json("apps", "list")] == ["good"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", '{\n"port": 1,\n}', "not valid JSON: .* line [23]"),
        ("config.toml", "port = ${NOT_SET_ANYWHERE}", "not valid TOML.*NOT_SET_ANYWHERE. is not set"),
        ("config.json", "[1]", "expected an object"),
        ("config.json", '{"appManager.array.apps": 5}', "expected a list"),
        (".env", 'A=1\n\nSOKETI_DEFAULT_APP_SECRET="open', "line 3 is not NAME=value"),
        (".env", "SOKETI_APP_MANAGER_DRIVER=mysql", "the apps are in mysql; give its URL"),
        (".env", "", "found no apps"),
        ("reverb.php", "<?php return [];", "PHP is not read"),
        ("apps.dump", "PGDMP", "pg_restore"),
        ("apps.sql.gz", b"\x1f\x8b\x08", "apps.sql.gz: "),
        ("photo.png", bytes(range(256)), "photo.png: line"),
    ],
)
def test_a_source_that_cannot_be_read_is_explained(keepwire, write, name, content, message):
    assert re.search(message, keepwire.fails("import", write(name, content)))
    assert not keepwire.data_dir.exists()


def test_a_value_that_the_store_tidies_is_unchanged_at_a_repeat(keepwire, write):
    row = {"id": "1", "key": "k", "secret": "s", "allowed_origins": "https://Shop.example:443/"}
    path = write("apps.json", json.dumps([row]))
    assert [results(keepwire.json("import", path))["1"] for _ in range(2)] == ["created", "unchanged"]
