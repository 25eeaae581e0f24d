"""The server's settings, which must always pass `keepwire check`."""

import json
import tomllib

import pytest
from typer.testing import CliRunner

from keepwire.cli import app
from tests.importer.reports import urgent
from tests.support.tls import CA_FILE

pytestmark = pytest.mark.slow

APPS = {"reverb": "REVERB_APP_", "soketi": "SOKETI_DEFAULT_APP_", "sockudo": "SOCKUDO_DEFAULT_APP_"}
SCALING = {
    "reverb": "REVERB_SCALING_ENABLED=true",
    "soketi": "SOKETI_ADAPTER_DRIVER=redis",
    "sockudo": "ADAPTER_DRIVER=redis",
}
MASTER_TLS = "DATABASE_REDIS_MASTER_TLS"
SENTINELS = [{"host": "a", "port": 1}, {"host": "::1"}]


@pytest.fixture
def carry(keepwire, write, tmp_path):
    """Gives the file that was written and the urgent notes."""

    def carry(peer, lines="", document=None):
        credentials = [f"{APPS[peer]}{name}=x" for name in ("ID", "KEY", "SECRET")]
        text = "\n".join([*credentials, SCALING[peer], *lines.split()])
        sources, config = (
            [write(".env", text), write("a.json", json.dumps(document or {}))],
            tmp_path / "new.toml",
        )
        assert "hunter2" not in keepwire("import", *sources, "--dry-run")
        report = keepwire.json("import", *sources, "--write-config", config)
        check = CliRunner().invoke(app, ["check", "--config", str(config)])
        assert check.exit_code == 0, check.output
        return tomllib.loads(config.read_text()), urgent(report)

    return carry


@pytest.mark.parametrize(
    ("peer", "lines", "document", "url"),
    [
        ("reverb", "REDIS_HOST=tls://cache.test", None, "rediss://cache.test:6379/0"),
        ("reverb", "REDIS_HOST=cache:7 REDIS_SCHEME=tls REDIS_DB=2", None, "rediss://cache:7/2"),
        ("reverb", "REDIS_HOST=::1 REDIS_PORT=7", None, "redis://[::1]:7/0"),
        ("reverb", "REDIS_HOST=/run/redis.sock REDIS_PORT=0", None, "unix:///run/redis.sock?db=0"),
        (
            "reverb",
            "REDIS_URL=tls://u:hunter2%40@c:7?database=3 REDIS_HOST=x",
            None,
            "rediss://u:hunter2%40@c:7/3",
        ),
        (
            "reverb",
            "REDIS_URL=tcp://c REDIS_PASSWORD=hunter2/ REDIS_DB=1",
            None,
            "redis://:hunter2%2F@c:6379/1",
        ),
        ("reverb", "REDIS_URL=rediss://c/1?ssl_cert_reqs=none", None, "rediss://c:6379/1?ssl_cert_reqs=none"),
        (
            "soketi",
            "SOKETI_DB_REDIS_HOST=c",
            {"database.redis": {"host": "x", "tls": {}}},
            "rediss://c:6379/0",
        ),
        (
            "soketi",
            "SOKETI_DB_REDIS_DB=4 "
            'SOKETI_ADAPTER_REDIS_PUB_OPTIONS={"host":"c","tls":{"rejectUnauthorized":false}}',
            None,
            "rediss://c:6379/4?ssl_cert_reqs=none",
        ),
        ("soketi", "", {"adapter.redis.redisPubOptions": {"port": 7}}, "redis://127.0.0.1:7/0"),
        (
            "soketi",
            "SOKETI_DB_REDIS_INSTANCE_NAME=main SOKETI_DB_REDIS_SENTINEL_PASSWORD=hunter2",
            {"database.redis.sentinels": SENTINELS},
            "redis+sentinel://a:1,[::1]:26379/main/0?sentinel_password=hunter2",
        ),
        ("sockudo", f"DATABASE_REDIS_HOST=c {MASTER_TLS}_ENABLED=true", None, "rediss://c:6379/0"),
        ("sockudo", "", {"database.redis.host": "rediss://c"}, "rediss://c:6379/0"),
        (
            "sockudo",
            "DATABASE_REDIS_PASSWORD=unused",
            {"adapter.redis.redis_pub_options.url": "rediss://c/2#insecure"},
            "rediss://c:6379/2?ssl_cert_reqs=none",
        ),
        (
            "sockudo",
            f"REDIS_URL=rediss://c {MASTER_TLS}_CA_PATH=CA_FILE",
            {"adapter.redis.redis_pub_options.url": "redis://x"},
            "rediss://c:6379/0?ssl_ca_certs=CA_FILE",
        ),
        ("sockudo", "REDIS_URL=redis+unix:///r.sock?pass=hunter2&db=1", None, "unix://:hunter2@/r.sock?db=1"),
        ("sockudo", "", {"database.redis.sentinels": SENTINELS[:1]}, "redis+sentinel://a:1/mymaster/0"),
    ],
)
def test_every_way_to_name_redis(carry, peer, lines, document, url):
    settings, notes = carry(peer, lines.replace("CA_FILE", str(CA_FILE)), document)
    assert settings["redis"] == url.replace("CA_FILE", str(CA_FILE)) and "redis" not in notes


@pytest.mark.parametrize(
    ("peer", "lines", "dropped", "flagged"),
    [
        ("soketi", "SOKETI_ADAPTER_REDIS_CLUSTER_MODE=1", "redis", "SOKETI_ADAPTER_DRIVER"),
        ("sockudo", "ADAPTER_DRIVER=nats", "redis", "ADAPTER_DRIVER"),
        ("sockudo", f"REDIS_URL=rediss://:hunter2@c {MASTER_TLS}_CA_PATH=/absent.pem", "redis", "redis"),
        ("reverb", "REDIS_PORT=many REDIS_PASSWORD=hunter2", "redis", "redis"),
        ("reverb", "REVERB_SERVER_HOST=https://ws.example", "host", "host"),
        ("reverb", "REVERB_SERVER_PORT=70000", "port", "port"),
        ("reverb", "REVERB_SERVER_PATH=/🎈", "path_prefix", "path_prefix"),
        ("soketi", "SOKETI_SSL_CERT=/site.pem", "tls_cert", "SOKETI_SSL_CERT"),
    ],
)
def test_what_would_not_work_here_is_left_out_and_flagged(carry, peer, lines, dropped, flagged):
    settings, notes = carry(peer, lines)
    assert dropped not in settings and flagged in notes


def test_without_the_redis_extra_the_url_waits_in_a_comment(carry, monkeypatch, tmp_path):
    monkeypatch.setattr("keepwire.tools.importer.server.find_spec", lambda name: None)
    assert "[redis]" in carry("reverb")[1]["redis"]
    assert '# redis = "redis://127.0.0.1:6379/0"' in (tmp_path / "new.toml").read_text()
