"""No app is invented, and no secret is misread without a word."""

import json

import pytest

from tests.importer.reports import SAMPLES, has, results, urgent

pytestmark = pytest.mark.slow

REAL = {"id": "1", "key": "k", "secret": "s"}
DEMO = {"id": "app-id", "key": "app-key", "secret": "app-secret"}


def variables(prefix, values):
    return "".join(f"{prefix}{name.upper()}={value}\n" for name, value in values.items())


def sockudo_file(*apps, **settings):
    return json.dumps(
        {"app_manager": {"array": {"apps": [app | {"enabled": True} for app in apps]}, **settings}}
    )


@pytest.mark.parametrize("soketi", ["SOKETI_PORT=6001\n", variables("SOKETI_DEFAULT_APP_", DEMO)])
def test_beside_laravels_credentials_there_is_no_demo_app(keepwire, write, soketi):
    assert results(keepwire.json("import", write(".env", soketi + variables("PUSHER_APP_", REAL)))) == {
        "1": "created"
    }


def test_soketis_limits_go_to_the_app_that_laravel_names(keepwire, write):
    keepwire("import", write(".env", "SOKETI_DEFAULT_APP_MAX_CONNS=7\n" + variables("PUSHER_APP_", REAL)))
    has(keepwire, "1", secret="s", max_connections=7, cache_ttl=3600)


@pytest.mark.parametrize(
    "content", ["SOKETI_PORT=1", "SOKETI_DEFAULT_APP_MAX_CONNS=1", '{"appManager.array.apps": []}']
)
def test_a_soketi_that_ran_only_its_demo_app_brings_none(keepwire, write, content):
    assert "public demo app" in keepwire.fails("import", write("settings", content))


@pytest.mark.parametrize(
    "content", ["SOKETI_DEFAULT_APP_ID=mine", "DEFAULT_APP_ID=mine", '{"appManager.array.apps.0.id": "mine"}']
)
def test_a_secret_that_was_never_set_is_not_filled_in(keepwire, write, content):
    (app,) = keepwire.json("import", write("settings", content), status=1)["apps"]
    assert (app["id"], app["result"]) == ("mine", "refused") and "SECRET is not set" in app["detail"]


def test_an_id_and_a_key_are_those_that_clients_used(keepwire, write):
    keepwire("import", write(".env", "SOKETI_DEFAULT_APP_SECRET=s"))
    has(keepwire, "app-id", key="app-key", secret="s")


def test_a_demo_app_that_is_written_out_and_alone_comes_with_a_warning_first(keepwire, write):
    first, _, rest = keepwire("import", write("config.json", sockudo_file(DEMO))).partition("RESULT")
    assert "anyone can look up" in first and "created" in rest


def test_apps_in_the_wrong_place_are_found(keepwire, write):
    report = keepwire.json("import", write("a.json", json.dumps({"appManager.apps": [REAL]})))
    assert (results(report), list(urgent(report))) == ({"1": "created"}, ["appManager.apps"])
    both = {"appManager": {"array.apps": [REAL], "apps": [REAL | {"id": "2"}]}}
    report = keepwire.json("import", write("b.json", json.dumps(both)))
    assert results(report) == {"1": "unchanged"} and "left out" in urgent(report)["appManager.apps"]


@pytest.mark.parametrize(
    "line",
    [
        "SOCKUDO_SKIP_INLINE_APPS=true",
        "APP_MANAGER_REGISTER_INLINE_APPS=0",
        "SOCKUDO_DEFAULT_APP_ENABLED=false",
    ],
)
def test_apps_that_sockudo_skips_are_skipped(keepwire, write, line):
    assert "makes Sockudo skip" in keepwire.fails(
        "import", write("a.json", sockudo_file(REAL)), write(".env", line)
    )


def test_sockudo_serves_its_files_apps_beside_its_databases(keepwire, write):
    config = write("a.json", sockudo_file(REAL | {"allowed_origins": ["ANY"]}, DEMO, driver="mysql"))
    report = keepwire.json("import", config)
    assert results(report) == {"1": "created"} and "app_manager.driver" in urgent(report)
    has(keepwire, "1", allowed_origins=[])


def test_a_neighbours_variables_are_not_taken_for_soketis(keepwire, write):
    text = (
        "PORT=3000\nHOST=::1\nREDIS_URL=redis://other\nDEFAULT_APP_LOCALE=en\nSOKETI_ADAPTER_DRIVER=redis\n"
    )
    report = keepwire.json("import", write(".env", text + variables("SOKETI_DEFAULT_APP_", REAL)))
    assert results(report) == {"1": "created"}
    assert report["server"] == {"host": "0.0.0.0", "port": 6001, "redis": "redis://127.0.0.1:6379/0"}


@pytest.mark.parametrize(
    ("lines", "secret", "is_flagged"),
    [
        ("PUSHER_APP_SECRET=abc#def", "abc", True),
        ("SHARED=abc#def\nPUSHER_APP_SECRET=${SHARED}", "abc", True),
        ("PATH=/usr/bin\nPUSHER_APP_SECRET=abc#def", "abc#def", True),
        ('PUSHER_APP_SECRET="abc#def"', "abc#def", False),
        ("MAIL_PASSWORD=abc#def\nPUSHER_APP_SECRET=abc # rotated", "abc", False),
    ],
)
def test_a_hash_is_read_as_the_server_read_it_and_flagged(keepwire, write, lines, secret, is_flagged):
    report = keepwire.json("import", write(".env", f"PUSHER_APP_ID=1\nPUSHER_APP_KEY=k\n{lines}\n"))
    has(keepwire, "1", secret=secret)
    assert list(urgent(report)) == ["PUSHER_APP_SECRET"] * is_flagged and "abc" not in str(report)


def test_reverbs_unlimited_client_events_are_flagged(keepwire, write):
    assert "20 messages a second" in keepwire("import", write(".env", variables("REVERB_APP_", REAL)))


def test_a_reference_that_is_not_set_is_never_stored_as_text(keepwire, write):
    hook = {"url": "https://a.example/", "event_types": ["client_event"], "headers": {"Token": "${NOT_SET}"}}
    report = keepwire.json("import", write("a.json", json.dumps([REAL | {"webhooks": [hook]}])), status=1)
    assert report["apps"][0]["detail"] == "headers.Token refers to NOT_SET, which is not set"


def test_hundreds_of_settings_that_need_no_action_take_a_few_lines(keepwire, write):
    many = write("more.toml", "".join(f"[push.part{n}]\nenabled = true\n" for n in range(300)))
    text = keepwire("import", SAMPLES / "sockudo.toml", many)
    assert text.startswith("See to these") and "push.* (301)" in text and text.count("\n") < 40


@pytest.mark.parametrize(
    ("suffix", "content", "setting"),
    [
        (
            "json",
            '{"appManager.array.apps": [{"id": "@", "key": "k", "secret": "s"}]}',
            "appManager.array.apps",
        ),
        ("env", "PUSHER_APP_ID=@\nPUSHER_APP_KEY=k\nPUSHER_APP_SECRET=s\nMAIL_HOST=@", "PUSHER_APP_ID"),
    ],
)
def test_an_app_that_a_later_source_replaces_is_not_dropped_in_silence(
    keepwire, write, suffix, content, setting
):
    first, second = (write(f"{number}.{suffix}", content.replace("@", number)) for number in "12")
    assert urgent(keepwire.json("import", first, first, "--dry-run")) == {}
    report = keepwire.json("import", first, second)
    assert results(report) == {"2": "created"}
    assert list(urgent(report)) == [setting] and "one at a time" in urgent(report)[setting]
