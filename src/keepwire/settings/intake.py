"""The telemetry intake's settings, and the kinds of value that apps have for it. See docs/intake.md."""

import hashlib
import re
import warnings
from collections.abc import Callable
from dataclasses import field
from typing import Annotated, Literal, NamedTuple

from keepwire.settings.rules import After, Around, Before, Bounds
from keepwire.settings.section import Section
from keepwire.settings.values import (
    KB,
    MB,
    Count,
    Delay,
    HttpUrl,
    Port,
    Seconds,
    Size,
    Text,
    TextList,
)

TokenKind = Literal["write", "read"]
TOKEN_SETTINGS: dict[TokenKind, str] = {"write": "intake_tokens", "read": "read_tokens"}
READY_RULES = {"@kubernetes": "(apiserver|etcd|workqueue)_.*_bucket"}

# Each usage column that has a daily budget, and the setting of an app or a plan that holds that budget.
DAILY_BUDGETS = {
    "samples": "samples_per_day",
    "log_bytes": "log_bytes_per_day",
    "trace_bytes": "trace_bytes_per_day",
    "new_streams": "max_new_streams",
}

_DEFAULT_MEMORY = 4096 * MB
_PROGRAM = 140 * MB  # Python, the libraries and their caches.
_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
_ESCAPE = re.compile(r"\\[^1-9]")
_WIDE_ESCAPES = {r"\u", r"\U", r"\N"}
_NEEDS_BACKTRACKING = re.compile(r"\(\?(?:<?[=!]|P=|[>(])|\\[1-9]|[*+?}]\+")


def token_digest(token: bytes) -> str:
    return f"sha256:{hashlib.sha256(token).hexdigest()}"


def token_id(digest: str) -> str:
    """A token's public id, by which it is listed and revoked."""
    return digest.removeprefix("sha256:")[:12]


def _as_digests(tokens: tuple[str, ...]) -> tuple[str, ...]:
    """Hashed as they are read, so that no store, file or answer ever holds one."""
    if not all(re.fullmatch(r"[!-~]+", token) for token in tokens):
        raise ValueError("expected tokens in ASCII, without spaces")
    if any(token.startswith("sha256:") and not _DIGEST.fullmatch(token) for token in tokens):
        raise ValueError('expected 64 lower-case hexadecimal digits after "sha256:"')
    return tuple(token if _DIGEST.fullmatch(token) else token_digest(token.encode()) for token in tokens)


def _by_token_id(names: dict[str, str]) -> dict[str, str]:
    """A settings file may give the token itself, since its writer does not know the id."""
    return {
        key if re.fullmatch(r"[0-9a-f]{12}", key) else token_id(*_as_digests((key,))): name
        for key, name in names.items()
    }


def _stripped(value: object) -> object:
    return value.strip() if isinstance(value, str) else value


def _or_zero(value: object, as_size: Callable[[object], int]) -> int:
    """A plan without logs has a budget of 0, which no other size may be."""
    return 0 if str(value).strip() == "0" else as_size(value)


def check_drop_rules(rules: tuple[str, ...]) -> tuple[str, ...]:
    """Only parses them. The intake runs them with RE2, which workers need not have."""
    for rule in rules:
        if rule.startswith("@") and rule not in READY_RULES:
            raise ValueError(f"{rule} is not a ready rule; there is {', '.join(READY_RULES)}")
        # Python takes milliseconds over each wide range of characters, and workers parse tenants' rules too.
        if not rule.isascii() or _WIDE_ESCAPES.intersection(_ESCAPE.findall(rule)):
            raise ValueError(r"expected regular expressions in ASCII, without \u, \U or \N")
        try:
            with warnings.catch_warnings(action="ignore"):
                re.compile(rule, re.ASCII)
        except (re.error, OverflowError, RecursionError, ValueError) as error:
            raise ValueError(f"expected regular expressions ({error})") from None
        if _NEEDS_BACKTRACKING.search(_ESCAPE.sub("x", rule)):
            raise ValueError("expected RE2's syntax, which has no look-around or back-references")
    return rules


Tokens = Annotated[TextList, Bounds(max_length=100), After(_as_digests)]
SizeOrZero = Annotated[Size, Around(_or_zero)]
TokenName = Annotated[str, Bounds(min_length=1, max_length=100), Before(_stripped)]
TokenNames = Annotated[dict[str, TokenName], Bounds(max_length=200), After(_by_token_id)]
DropRules = Annotated[TextList, Bounds(max_length=50), After(check_drop_rules)]


class MemoryPlan(NamedTuple):
    """How the intake's `max_memory` is divided, in bytes. A tenth is left for the allocator's waste."""

    least: int  # The smallest `max_memory` that the other settings allow.
    decodes: int  # How many may run at once.
    requests: int
    heads: int
    tables: int


class Intake(Section):
    host: Text = "127.0.0.1"
    port: Port = 6003
    tls: bool = False
    public_url: HttpUrl | None = None  # As agents reach it.
    grace: Delay | None = None  # For telemetry, in place of each account's own.
    rate_status: Literal[429, 503] = 503  # On the Prometheus paths. Prometheus discards its data on 429.

    metrics_url: HttpUrl | None = field(default=None, repr=False)
    logs_url: HttpUrl | None = field(default=None, repr=False)
    traces_url: HttpUrl | None = field(default=None, repr=False)
    metrics_read_url: HttpUrl | None = field(default=None, repr=False)
    logs_read_url: HttpUrl | None = field(default=None, repr=False)
    traces_read_url: HttpUrl | None = field(default=None, repr=False)
    metrics_cluster: bool = False
    backend_timeout: Seconds = 25

    max_memory: Size | None = None
    max_body_size: Size = 16 * MB
    max_decoded_size: Size = 32 * MB
    max_request_items: Count = 500_000  # Series, lines, log records or spans.
    max_labels: Count = 29  # One fewer than the back end keeps, to leave room for the tenant's.
    max_decodes: Count = 4
    decode_share: Annotated[float, Bounds(gt=0, le=1)] = (
        0.5  # Of a core, for one account's text, OTLP and logs.
    )
    max_connections: Count = 4096
    max_app_requests: Count = 128

    @property
    def memory(self) -> MemoryPlan:
        largest = max(self.max_body_size, self.max_decoded_size)
        fixed = _PROGRAM + self.max_connections * (96 if self.tls else 16) * KB
        decode = self.max_body_size + 7 * self.max_decoded_size + 200 * self.max_request_items
        requests, heads, tables = 4 * largest + 16 * MB, 16 * MB, 32 * MB
        least = (fixed + decode + requests + heads + tables) * 10 // 9
        spare = ((self.max_memory or max(_DEFAULT_MEMORY, 2 * least)) - least) * 9 // 10
        more_decodes = max(min(self.max_decodes - 1, spare * 2 // 5 // decode), 0)
        part = (spare - more_decodes * decode) // 20
        return MemoryPlan(least, 1 + more_decodes, requests + 4 * part, heads + part, tables + 15 * part)

    def __post_init__(self) -> None:
        if not (self.metrics_url or self.logs_url or self.traces_url):
            raise ValueError("needs a back end: metrics_url, logs_url or traces_url")
        for signal in ("metrics", "logs", "traces"):
            if getattr(self, f"{signal}_read_url") and not getattr(self, f"{signal}_url"):
                raise ValueError(f"{signal}_read_url needs {signal}_url")
        if self.metrics_cluster and not self.metrics_read_url:
            raise ValueError("metrics_cluster needs metrics_url (vminsert) and metrics_read_url (vmselect)")
        if self.max_memory and self.max_memory < (least := self.memory.least):
            raise ValueError(
                f"max_memory must be at least {least // MB + 1}MB, or else lower max_decoded_size, "
                "max_body_size, max_request_items or max_connections"
            )
