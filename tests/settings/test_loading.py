"""`load` reads without pydantic what pydantic has passed, and the two must agree."""

import json
import subprocess
import sys

import pytest
from pydantic import ValidationError

from keepwire.settings.intake import Intake
from keepwire.settings.section import Unfit
from keepwire.settings.server import Settings
from keepwire.settings.tenancy import Account, App, ChannelRule, Plan, Webhook

REQUIRED = {
    Settings: {"tls_cert": "a.pem", "operator_webhook_secret": "s", "redis": "redis://a"},
    Intake: {"logs_url": "http://a", "metrics_url": "http://a", "traces_url": "http://a"},
    App: {"id": "1", "key": "k", "secret": "s"},
    Account: {"name": "a"},
    Plan: {"name": "a"},
    ChannelRule: {"match": "*", "history": 5},
    Webhook: {"url": "http://a"},
}
VALUES = [
    *(
        None,
        True,
        -1,
        0,
        2,
        429,
        0.5,
        70_000,
        2**33,
        "",
        "a",
        "a b",
        "x" * 600,
        "1GB",
        "5min",
        "7/min",
        "off",
    ),
    *("block", "json", "c", "selectors", "https://a.test", "a@b.test", "2030-01-31", "2030-01-31T12:00:00"),
    *("2030-01-31T12:00:00+02:00", [], ["a.test"], ["10.0.0.0/8"], ["[::1]:1"], ["cache_miss"], ["a"] * 101),
    *({"a": "b"}, {"a": "\n"}, {"max_event_size": "1KB"}, REQUIRED[Intake]),
    *([values] for section, values in REQUIRED.items() if section not in (Settings, Intake)),
]


@pytest.mark.parametrize("section", REQUIRED)
def test_what_is_written_is_loaded_as_it_was_and_what_is_refused_is_not_loaded(section):
    for name in section.model_fields:
        accepted = 0
        for value in VALUES:
            given = REQUIRED[section] | {name: value}
            try:
                checked = section.model_validate(given)
            except ValidationError:
                if name != "app_defaults":  # Checked when it is written, and again when it makes an app.
                    with pytest.raises(Unfit):
                        section.load(given)
                continue
            accepted += 1
            loaded = section.load(json.loads(json.dumps(checked.model_dump(exclude_unset=True))))
            assert (loaded, loaded.model_fields_set) == (checked, set(given)), (name, value)
            assert section.load(json.loads(checked.model_dump_json())) == checked, (name, value)
        assert accepted, f"no value here suits {name}"


def test_a_fault_is_named_by_its_path():
    with pytest.raises(Unfit, match=r"^webhooks\.url: is required$"):
        App.load(REQUIRED[App] | {"webhooks": [{}]})


def test_a_worker_starts_without_the_large_libraries():
    large = {"pydantic", "aiohttp", "sqlalchemy"}
    script = f"import sys, keepwire.worker.__main__; print({large} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
