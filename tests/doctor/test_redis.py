"""Redis as it is rented: the doctor's verdict must be the server's."""

import ssl
import subprocess

import pytest

from keepwire.broker.redis.location import Location, connect
from keepwire.broker.redis.wire import Dialer, Failed
from keepwire.settings.server import Settings
from keepwire.tools.doctor.services import check_services
from tests.support.redis import Redis
from tests.support.services import free_port, require
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

LEAST_RIGHTS = "~kw:* &kw:* +@all -@dangerous +info"


@pytest.fixture
def examine(tmp_path):
    async def examine(url):
        findings = await check_services(Settings(data_dir=tmp_path, redis=url))
        return {each.subject: each for each in findings if each.subject.startswith("Redis")}

    return examine


@pytest.fixture
def private_authority(tmp_path, monkeypatch):
    """Redis behind an authority as `openssl req -x509` makes them, with Python 3.13's defaults."""

    def strict(*args, _usual=ssl.create_default_context, **options):
        context = _usual(*args, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", strict)
    (tmp_path / "extensions").write_text("subjectAltName=IP:127.0.0.1")
    for command in (
        "req -x509 -newkey ed25519 -nodes -subj /CN=authority -keyout ca.key -out ca.pem",
        "req -newkey ed25519 -nodes -subj /CN=redis -keyout redis.key -out redis.csr",
        "x509 -req -in redis.csr -CA ca.pem -CAkey ca.key -extfile extensions -out redis.pem",
    ):
        subprocess.run([require("openssl"), *command.split()], cwd=tmp_path, check=True, capture_output=True)
    files = f"tls-cert-file {tmp_path}/redis.pem", f"tls-key-file {tmp_path}/redis.key"
    with Redis(f"tls-port {(port := free_port())}", "tls-auth-clients no", *files):
        yield port, tmp_path / "ca.pem"


async def test_the_least_rights_are_enough_and_nothing_is_left_behind(examine):
    with Redis(f"user kw on >secret {LEAST_RIGHTS}") as redis:
        found = await examine(f"tcp://127.0.0.1:{redis.port}?username=kw&password=secret")
        assert [each.level for each in found.values()] == ["ok"]
        assert (redis.client.dbsize(), redis.client.acl_log()) == (0, [])


@pytest.mark.parametrize("lack", ["resetchannels", "resetkeys", "-@scripting", "-@stream", "-info"])
async def test_a_user_with_too_few_rights_is_told_which_to_give(examine, lack):
    with Redis(f"user kw on >secret {LEAST_RIGHTS} {lack}") as redis:
        found = (await examine(f"redis://kw:secret@127.0.0.1:{redis.port}"))["Redis"]
    assert found.level == "problem" and found.advice.endswith(LEAST_RIGHTS)


async def test_cluster_mode_is_a_problem(examine):
    with Redis("cluster-enabled yes", f"cluster-port {free_port()}") as redis:
        assert "found a cluster" in (await examine(redis.url))["Redis"].found


async def test_without_hello_neither_the_doctor_nor_the_log_shows_the_password(examine, serve):
    with Redis(password="hunter2") as redis:
        redis.kill()
        with (redis.folder / "redis.conf").open("a") as config:
            config.write('rename-command HELLO ""\n')
        redis.client = type(redis.client)("127.0.0.1", redis.port, password="hunter2", protocol=2, retry=None)
        redis.start()
        found = (await examine(redis.url))["Redis"]
        log = serve({"redis": redis.url}, console=False)
        wait_until(lambda: "does not know HELLO" in log.logs)
        with pytest.raises(Failed) as sentinel:
            await Dialer(f"redis+sentinel://127.0.0.1:{redis.port}/main?sentinel_password=hunter2").dial()
    assert found.level == "problem" and "does not know HELLO" in found.found
    assert "hunter2" not in f"{found} {log.logs} {sentinel.value}"


async def test_a_policy_that_evicts_is_reported_even_where_config_is_hidden(examine):
    with Redis("user kw on >secret ~* &* +@all -config") as redis:

        async def level(policy, limit):
            redis.client.config_set("maxmemory-policy", policy, "maxmemory", limit)
            found = await examine(f"redis://kw:secret@127.0.0.1:{redis.port}")
            return found.get("Redis eviction", found["Redis"]).level

        assert await level("noeviction", "1gb") == "ok"
        assert await level("allkeys-lru", 0) == await level("volatile-lru", "1gb") == "warning"
        assert await level("allkeys-lru", "1gb") == await level("noeviction", 1) == "problem"
        redis.client.config_set("maxmemory", 0)
        redis.client.set("another program's", 1, ex=600)
        await level("volatile-lru", 1)
        assert await level("volatile-lru", "1gb") == "problem"


async def test_a_private_authority_is_trusted_under_strict_defaults(examine, private_authority):
    port, authority = private_authority
    url = f"tls://127.0.0.1:{port}?ssl_ca_certs={authority}"
    assert (await examine(url))["Redis"].level == "ok"
    async with connect(url) as client:
        assert await client.ping()
    url = url.replace("127.0.0.1", "localhost")
    assert "verify failed" in (await examine(url))["Redis"].found
    assert (await examine(f"{url}&ssl_check_hostname=false"))["Redis"].level == "ok"


async def test_herokus_unchecked_certificate_works_with_a_warning(examine, private_authority):
    url = f"rediss://127.0.0.1:{private_authority[0]}"
    assert "verify failed" in (await examine(f"{url}?ssl_cert_reqs=optional"))["Redis"].found
    found = await examine(f"{url}?ssl_cert_reqs=CERT_NONE")
    assert (found["Redis"].level, found["Redis TLS"].level) == ("ok", "warning")
    async with connect(f"{url}?ssl_cert_reqs=none") as client:
        assert await client.ping()
    with pytest.raises(ValueError, match="one of required"):
        Location.parse(f"{url}?ssl_cert_reqs=no")
