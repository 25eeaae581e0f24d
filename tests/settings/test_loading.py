import codecs

import pytest

from keepwire.settings.errors import SettingsError
from keepwire.settings.sources import load

APP = '[[apps]]\nid = "1"\nkey = "k"\nsecret = "s"\n'
FILE = f'# Caf\u00e9\nport = 7000\n{APP}name = "Zo\u00eb"\n'


@pytest.fixture
def read(tmp_path):
    def read(content, environ=None, **flags):
        path = tmp_path / "keepwire.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(path, flags, environ or {})

    return read


@pytest.fixture
def error(read):
    def error(*args, **flags):
        with pytest.raises(SettingsError) as raised:
            read(*args, **flags)
        return str(raised.value)

    return error


def test_the_defaults_bind_loopback_and_hold_no_secret():
    settings = load(environ={})
    assert (settings.host, settings.port, settings.console_host) == ("127.0.0.1", 6001, "127.0.0.1")
    assert (settings.apps, settings.admin_token, settings.trusted_proxies) == ((), None, ())


def test_the_defaults_suit_someone_coming_from_another_server(read):
    settings = read(APP)
    [app] = settings.apps
    assert (settings.ping_interval, settings.write_timeout, settings.outbox_size) == (30, 10, 1024 * 1024)
    assert app.client_events and app.max_presence_members > 100
    assert {app.publish_rate, app.read_rate, app.connect_rate, app.address_rate} == {None}


def test_flags_beat_variables_which_beat_the_file(read):
    variables = {"KEEPWIRE_PORT": "7001"}
    assert read(FILE, port=None).port == 7000
    assert read(FILE, variables).port == 7001
    assert read(FILE, variables, port=7002).port == 7002


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + FILE.encode(),
        FILE.replace("\n", "\r\n").encode(),
        codecs.BOM_UTF8 + FILE.replace("\n", "\r\n").encode(),
        FILE.replace("\n", "\r\n").encode("utf-16"),
        FILE.rstrip().encode(),
    ],
    ids=["bom", "crlf", "notepad", "powershell", "no-last-newline"],
)
def test_files_saved_on_windows_read_the_same(read, content):
    assert read(content) == read(FILE)


def test_ids_keys_and_secrets_may_be_typed_as_numbers(read):
    [app] = read("[[apps]]\nid = 1001\nkey = 22\nsecret = 333").apps
    assert (app.id, app.key, app.secret) == ("1001", "22", "333")


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("outbox_size", "4096", 4096),
        ("outbox_size", '"100KB"', 102_400),
        ("outbox_size", '"1.5 mb"', 1_572_864),
        ("ping_interval", '"500ms"', 0.5),
        ("ping_interval", '"2min"', 120),
        ("trusted_proxies", '"10.0.0.0/8, ::1"', ("10.0.0.0/8", "::1")),
        ("path_prefix", '"realtime/"', "/realtime"),
        ("path_prefix", '"/"', ""),
    ],
)
def test_values_are_read_as_people_write_them(read, name, text, value):
    assert getattr(read(f"{name} = {text}"), name) == value


def test_a_relative_data_folder_lies_beside_the_file(read, tmp_path):
    assert read('data_dir = "state"').data_dir == tmp_path / "state"


def test_variables_define_an_app_even_from_a_windows_env_file(read):
    variables = {"KEEPWIRE_APP_ID": "2\r", "KEEPWIRE_APP_KEY": "k2\r", "KEEPWIRE_APP_SECRET": "s2\r"}
    assert [(app.id, app.secret) for app in read(APP, variables).apps] == [("1", "s"), ("2", "s2")]


def test_a_variable_can_give_the_secret_of_an_app_in_the_file(read):
    [app] = read('[[apps]]\nid = 1\nkey = "k"', {"KEEPWIRE_APP_ID": "1", "KEEPWIRE_APP_SECRET": "s"}).apps
    assert (app.key, app.secret) == ("k", "s")


def test_the_variables_that_kubernetes_adds_for_a_service_are_ignored(read):
    variables = {"KEEPWIRE_PORT": "tcp://10.0.0.1:6001", "KEEPWIRE_SERVICE_HOST": "10.0.0.1"}
    assert read(FILE, variables).port == 7000


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("prot = 1", ["prot", "unknown", '"port"']),
        (APP + "max_conections = 5", ["apps[0].max_conections", '"max_connections"']),
        (APP + '[[apps.channels]]\nmatch = "a"\nhistroy = 5', ["apps[0].channels[0].histroy", '"history"']),
        (APP + "port = 1", ["apps[0].port", "top-level"]),
        ("client_events = true", ["client_events", "[[apps]]"]),
        ('port = "http"', ["port", "expected", "integer", "'http'"]),
        ("port = 70000", ["port", "65535", "70000"]),
        ("port = true", ["port", "whole number"]),
        ('outbox_size = "big"', ["outbox_size", "100KB", "'big'"]),
        ("ping_interval = 0", ["ping_interval", "greater than 0"]),
        ("ping_interval = nan", ["ping_interval", "a time such as"]),
        (APP + "publish_rate = 100", ["apps[0].publish_rate", "100/min"]),
        (APP + 'when_slow = "wait"', ["apps[0].when_slow", "'disconnect'", "'wait'"]),
        (APP + 'webhooks = [{url = "example.com"}]', ["apps[0].webhooks[0].url", "https://"]),
        ('listen = ["6001"]', ["listen", "unix:"]),
        ('trusted_proxies = ["proxy"]', ["trusted_proxies", "10.0.0.0/8"]),
        ('[[apps]]\nid = 1\nkey = "k"', ["apps[0].secret", "required"]),
        ('[[apps]]\nid = 1\nkey = "a:b"\nsecret = "s"', ["apps[0].key", "without"]),
        ('[apps]\nid = 1\nkey = "k"\nsecret = "s"', ["apps", "a list"]),
        (APP + APP.replace('"k"', '"other"'), ['id "1"']),
        (APP + 'account = "acme"', ["acme", "[[accounts]]"]),
        ("workers = 2", ["workers", "redis"]),
        ("port = 6002", ["port", "console_port"]),
        ("drain_window = 60", ["drain_window", "stop_grace"]),
        ("\n\nport = ", ["keepwire.toml", "TOML"]),
        (b"port = 1\n# caf\xe9\n", ["line 2", "UTF-8"]),
    ],
)
def test_a_wrong_setting_is_named_with_what_was_expected(error, content, words):
    message = error(content)
    assert [word for word in words if word not in message] == [], message


@pytest.mark.parametrize("when_slow", ["drop", "latest"])
@pytest.mark.parametrize(
    "rules", ['when_slow = "{}"\n[[apps.channels]]\n', '[[apps.channels]]\nwhen_slow = "{}"\n']
)
def test_history_cannot_go_with_a_policy_that_discards(error, rules, when_slow):
    message = error(APP + rules.format(when_slow) + 'match = "chat-*"\nhistory = 10')
    assert "chat-*" in message and "history" in message and when_slow in message


def test_every_problem_is_reported_at_once(error):
    assert len(error('prot = 1\noutbox_size = "big"\nworkers = 0').splitlines()) == 3


def test_an_error_names_the_variable_or_flag_that_caused_it(error):
    assert error("", {"KEEPWIRE_PORT": "x"}).startswith("KEEPWIRE_PORT:")
    assert error("", console_port=-1).startswith("--console-port:")
    assert "KEEPWIRE_APP_SECRET" in error("", {"KEEPWIRE_APP_ID": "1", "KEEPWIRE_APP_KEY": "k"})
    assert "KEEPWIRE_PORT" in error("", {"KEEPWIRE_PROT": "1"})


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(SettingsError, match=r"absent\.toml: No such file"):
        load(tmp_path / "absent.toml", environ={})


@pytest.mark.parametrize(
    "content",
    [
        APP.replace('"s"', '["hunter2"]'),
        APP.replace('"s"', '"hunter2"') * 2,
        APP.replace('"s"', '"hunter2"') + 'secrte = "hunter2"',
        'apps = [["1", "k", "hunter2"]]',
        'admin_token = ["hunter2"]',
    ],
)
def test_errors_never_repeat_a_secret(error, content):
    assert "hunter2" not in error(content)


def test_printed_settings_hold_no_secret(read):
    content = 'admin_token = "hunter2"\nredis = "redis://:hunter2@localhost"\n' + APP.replace(
        '"s"', '"hunter2"'
    )
    assert "hunter2" not in repr(read(content))
