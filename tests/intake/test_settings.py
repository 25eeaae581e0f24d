import hashlib
import subprocess
import sys

import pytest

from keepwire.limits.window import SlidingWindows
from keepwire.settings.errors import SettingsError
from keepwire.settings.sources import load
from keepwire.tenants.registry import Registry
from keepwire.tools.intake.access import Access
from keepwire.tools.intake.refusals import Refused, status_and_headers
from keepwire.tools.intake.routes import WRITES

APP = '[[apps]]\nid = "1"\nkey = "k"\nsecret = "s"\n'
INTAKE = '[intake]\nmetrics_url = "http://127.0.0.1:1"\n'


@pytest.fixture
def config(tmp_path):
    def write(text):
        (tmp_path / "keepwire.toml").write_text(f'data_dir = "data"\n{text}')
        return tmp_path / "keepwire.toml"

    return write


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("[intake]\nport = 7000", "needs a back end"),
        (INTAKE + "port = 6001", "intake.port is 6001 too"),
        (INTAKE + "metrics_cluster = true", "metrics_read_url"),
        (INTAKE + "log_url = 'http://127.0.0.1:1'", '"logs_url"'),
        (APP + "intake_tokens = ['hunter2']\nread_tokens = ['hunter2']", "appears twice"),
        (APP + "intake_tokens = ['hunter2 ']", "without spaces"),
        (APP + "drop_metrics = ['a(']", "regular expressions"),
        (APP + "drop_metrics = ['(?!a)b']", "RE2"),
        (APP + "drop_metrics = ['@k8s']", "@kubernetes"),
    ],
)
def test_a_mistake_is_named_without_showing_a_token(config, text, complaint):
    with pytest.raises(SettingsError) as raised:
        load(config(text), environ={})
    assert complaint in str(raised.value)
    assert "hunter2" not in str(raised.value)


def test_a_token_may_be_given_as_its_hash_and_only_that_is_kept(config):
    digest = f"sha256:{hashlib.sha256(b'hunter2').hexdigest()}"
    for given in ("hunter2", digest):
        settings = load(config(f"{APP}intake_tokens = ['{given}']"), environ={})
        assert "hunter2" not in settings.model_dump_json()
        access = Access(settings, SlidingWindows())
        assert access.identify("Bearer hunter2").policy.settings.id == "1"
        with pytest.raises(Refused):
            access.identify(f"Bearer {digest}")


def test_without_the_list_of_tenants_an_unknown_token_is_not_called_bad(config):
    settings = load(config(INTAKE), environ={})
    access = Access(settings, SlidingWindows())
    with pytest.raises(Refused) as raised:
        access.identify("Bearer unknown")
    assert {status_and_headers(raised.value, route, settings.intake)[0] for route in WRITES.values()} == {503}
    registry = Registry(settings)
    registry.write_roster()
    registry.close()
    with pytest.raises(Refused, match="not valid"):
        access.identify("Bearer unknown")


async def test_replacing_tokens_does_not_raise_the_rate(config):
    settings = load(config(INTAKE), environ={})
    registry, access = Registry(settings), Access(settings, SlidingWindows())
    app = registry.create_app({"intake_rate": "1/h", "max_tokens": 2}, actor="test")

    async def use_a_new_token():
        name, token = registry.create_token(app.id, "write", actor="test")
        await access.take_turn(access.identify(f"Bearer {token}"))
        registry.revoke_token(app.id, name, actor="test")

    await use_a_new_token()
    await use_a_new_token()
    with pytest.raises(Refused, match="this app may send 2/h"):
        await use_a_new_token()
    registry.close()


def test_the_missing_extra_is_named(config):
    program = "import sys; sys.modules['cramjam'] = None; from keepwire.cli import main; main()"
    command = [sys.executable, "-c", program, "check", "--config", config(INTAKE)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert 'pip install ".[intake]"' in result.stderr
