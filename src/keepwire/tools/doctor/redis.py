"""Whether Redis will do: it is dialled as a worker dials it, and asked for what a worker needs."""

from keepwire.broker.redis import names
from keepwire.broker.redis.wire import Dialer, Failed, Wire
from keepwire.tools.doctor.finding import Answer, Finding, Refused

_RIGHTS = "Give the user these rights: ~kw:* &kw:* +@all -@dangerous +info"
_SCRIPTS = names.APP_SCRIPT, names.PUBLISH_SCRIPT, names.NODES_SCRIPT, names.LIMIT_SCRIPT
_KEY = "kw:{:doctor}:probe"  # An app's id is quoted, so it cannot hold the colon.
# One write of each type, since rights go by type. It leaves nothing behind.
_PROBE = """
redis.call('PUBLISH', KEYS[1], '')
local writes = {{'SET', 1}, {'HSET', 1, 1}, {'RPUSH', 1}, {'SADD', 1}, {'ZADD', 1, 1}, {'XADD', '*', 1, 1}}
for _, write in ipairs(writes) do
  redis.call(write[1], KEYS[1], unpack(write, 2))
  redis.call('DEL', KEYS[1])
end
return redis.call('TIME')[1]
"""


async def ask_redis(url: str) -> Answer:
    try:
        dialer = Dialer(url, *_SCRIPTS)
        wire = await dialer.dial()
        try:
            await wire.ask("SUBSCRIBE", _KEY)
            seconds = await wire.ask("EVALSHA", await wire.ask("SCRIPT", "LOAD", _PROBE), 1, _KEY)
            findings = _check_eviction(await _info(wire))
        finally:
            wire.drop("the doctor has finished")
    except (Failed, OSError, ValueError) as error:
        advice = {"NOPERM": _RIGHTS, "OOM": "Raise its maxmemory."}.get(str(error).partition(" ")[0])
        raise Refused(str(error), _RIGHTS if "The user executing" in str(error) else advice) from None
    if not dialer.location.checks_certificate:
        found = "its certificate is not checked, so anyone on the way can read along"
        findings.append(
            Finding("warning", "Redis TLS", found, "If you have its authority, use ssl_ca_certs.")
        )
    return Answer(float(seconds), findings)


async def _info(wire: Wire) -> dict[str, str]:
    """Rented servers hide CONFIG, but not INFO."""
    text = (await wire.ask("INFO")).decode(errors="replace")
    return dict(line.partition(":")[::2] for line in text.splitlines())


def _check_eviction(info: dict[str, str]) -> list[Finding]:
    policy = info.get("maxmemory_policy", "noeviction")
    if policy == "noeviction":
        return []
    evicted = int(info.get("evicted_keys", 0))
    # Under volatile-*, only keys that expire are at risk.
    loses = "history, cached events and rates" if policy.startswith("volatile") else "presence and history"
    found = f"maxmemory-policy is {policy}, so a full Redis drops {loses} without a word"
    is_problem = evicted or (policy.startswith("allkeys") and info.get("maxmemory") != "0")
    advice = (
        "Set it to noeviction (on ElastiCache, in a parameter group), or give keepwire a Redis of its own."
    )
    found += f"; it has evicted {evicted:,} keys" if evicted else ""
    return [Finding("problem" if is_problem else "warning", "Redis eviction", found, advice)]
