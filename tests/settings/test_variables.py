import json

import pytest

from keepwire.settings.errors import SettingsError
from keepwire.settings.intake import Intake
from keepwire.settings.server import Settings
from keepwire.settings.sources import load
from keepwire.settings.tenancy import App

APP = {"APP_ID": "1", "APP_KEY": "k", "APP_SECRET": "s"}


def read(config=None, **variables):
    return load(config, environ={f"KEEPWIRE_{name}": str(value) for name, value in variables.items()})


def error(config=None, **variables):
    with pytest.raises(SettingsError) as raised:
        read(config, **variables)
    return str(raised.value)


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


@pytest.mark.parametrize(("prefix", "section"), [("", Settings), ("APP_", App), ("INTAKE_", Intake)])
def test_every_setting_has_a_variable(prefix, section):
    for name in section.model_fields:
        variable = f"{prefix}{name.upper()}"
        assert f"nearest valid name is KEEPWIRE_{variable}" in error(**{f"{variable}_": "1"})


def test_tables_are_json():
    settings = read(
        APP_CHANNELS='[{"match": "chat-*", "history": 5}]',
        APP_WEBHOOKS='[{"url": "https://a.example/", "events": ["client_event"]}]',
        APP_ACCOUNT="acme",
        ACCOUNTS='[{"name": "acme", "plan": "free", "expires": "2031-01-01"}]',
        PLANS='[{"name": "free"}]',
        APPS=json.dumps([{"id": 2, "key": "k2", "secret": "s2"}]),
        **APP,
    )
    other, app = settings.apps
    assert (other.id, app.channels[0].history, app.webhooks[0].events) == ("2", 5, ("client_event",))
    assert settings.accounts[0].expires.year == 2031


def test_the_intakes_variables_change_the_files_table_or_make_one(write):
    config = write("keepwire.toml", '[intake]\nlogs_url = "http://logs"\nport = 1')
    assert read(config, INTAKE_PORT=2).intake == Intake(logs_url="http://logs", port=2)
    assert read(INTAKE_LOGS_URL="http://logs", INTAKE_RATE_STATUS=429).intake.rate_status == 429
    assert error(INTAKE_PORT=2).startswith("KEEPWIRE_INTAKE_PORT: needs a back end")


def test_only_lists_and_tables_are_read_as_json():
    settings = read(**APP | {"APP_SECRET": '{"a"'}, LISTEN="[::1]:1", APP_DROP_METRICS='["a{1,2}", "b"]')
    assert (settings.listen, settings.apps[0].secret) == (("[::1]:1",), '{"a"')
    assert settings.apps[0].drop_metrics == ("a{1,2}", "b")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("https://hunter2.example/", "expected JSON such as ["),
        ('[{"url": "hunter2"}]', "[0].url: expected a URL"),
        ('{"url": "https://hunter2.example/"}', "expected a list"),
    ],
)
def test_a_mistake_in_json_is_named_by_its_variable_and_place(value, message):
    found = error(APP_WEBHOOKS=value, **APP)
    assert found.startswith(f"KEEPWIRE_APP_WEBHOOKS: {message}") and "hunter2" not in found


def test_a_tcp_address_is_passed_over_only_where_a_service_link_made_it():
    link = {"REDIS_PORT": "tcp://10.0.0.1:6379", "REDIS_PORT_6379_TCP_ADDR": "10.0.0.1"}
    assert read(REDIS="tcp://cache:6379", **link).redis == "tcp://cache:6379"
    assert read(INTAKE_PORT="tcp://10.0.0.1:6003", INTAKE_SERVICE_PORT_HTTP=6003).intake is None
    assert "unknown variable" in error(REDIS_PORT="tcp://cache:6379")
    assert error(PORT="tcp://0.0.0.0:7000").startswith("KEEPWIRE_PORT:")


def test_secrets_come_from_files(write):
    secret = write("secret", "hunter2\r\n")
    settings = read(APP_ID=1, APP_KEY="k", APP_SECRET_FILE=secret, ADMIN_TOKEN_FILE=secret)
    assert settings.apps[0].secret == settings.admin_token == "hunter2"
    config = write(
        "keepwire.toml", 'redis_file = "secret"\n[[apps]]\nid = 1\nkey = "k"\nsecret_file = "secret"'
    )
    assert read(config).apps[0].secret == read(config).redis == "hunter2"
    assert read(config, REDIS="redis://cache").redis == "redis://cache"


def test_a_secrets_file_that_is_missing_empty_or_ambiguous_stops_the_start(write, tmp_path):
    assert error(REDIS_FILE=tmp_path / "absent").startswith(
        f"KEEPWIRE_REDIS_FILE: {tmp_path}/absent: No such"
    )
    assert error(REDIS_FILE=write("empty", "\n")).endswith("is empty")
    assert "both set" in error(REDIS_FILE=write("url", "redis://a"), REDIS="redis://b")
    assert "both set" in error(write("keepwire.toml", 'redis = "redis://b"\nredis_file = "url"'))
    assert error(TLS_CERT_FILE="a.pem").endswith("the nearest valid name is KEEPWIRE_TLS_CERT")
