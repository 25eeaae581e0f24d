"""What things are called in Redis. Nodes of different releases share these, so none may change.

Each script touches keys with one hash tag, and an app's topics have its tag too, as Redis Cluster needs.
docs/redis-layout.md lists the keys.
"""

from functools import lru_cache
from importlib.resources import files
from urllib.parse import quote

from keepwire.broker.redis import timings
from keepwire.broker.redis.wire import Script
from keepwire.hub.broker import CACHED_NAMES, CACHED_SIZE
from keepwire.tenants.policy import Rule

NODES = "kw:{:nodes}:"  # An app's id is quoted, so it cannot hold the colon.
LIMITS = "kw:{:limits}:"


@lru_cache(maxsize=4096)
def app_keys(app: str) -> str:
    return f"kw:{{{quote(app, safe='')}}}:"


def topic(db: int, keys: str, name: str = "") -> str:
    """Topics ignore the database's number, so it is spelled out. An app's own topic has no name."""
    return f"{keys}{db}:{name}"


def node_of(name: bytes) -> str:
    """MACHINE/worker-N, which all of a node's names start with."""
    return name.decode().rpartition("/")[0]


def history_bounds(rule: Rule) -> tuple[int, int]:
    """A channel's count and age, as the scripts take them."""
    return rule.history, int(rule.history_age * 1000)


def _script(*names: str) -> Script:
    constants = f"local SETTLE_MS, REAP_MS = {timings.SETTLE * 1000:.0f}, {timings.REAP * 1000:.0f}"
    constants += f"\nlocal CACHED_NAMES, CACHED_SIZE = {CACHED_NAMES}, {CACHED_SIZE}"
    parts = (files(__package__).joinpath(f"lua/{name}.lua").read_text() for name in names)
    return Script("\n".join([constants, *parts]))


APP_SCRIPT = _script("common", "history", "cache", "presence", "app")
PUBLISH_SCRIPT = _script("common", "history", "cache", "publish")
NODES_SCRIPT = _script("nodes")
LIMIT_SCRIPT = _script("limit")
