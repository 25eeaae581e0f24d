"""The settings of one server. docs/configuration.md describes each."""

from collections import Counter
from collections.abc import Callable
from dataclasses import field
from pathlib import Path
from typing import Annotated, Literal

from keepwire.settings.addresses import parse_listener, parse_proxy
from keepwire.settings.intake import Intake
from keepwire.settings.memory import MIN_BUDGET, MemoryParts, default_budget, divide
from keepwire.settings.rules import After
from keepwire.settings.section import Section
from keepwire.settings.tenancy import Account, App, Plan
from keepwire.settings.tls import (
    DEFAULT_PORT,
    LETS_ENCRYPT,
    CertificateFiles,
    DirectoryUrl,
    Domains,
    Email,
    ordered_files,
)
from keepwire.settings.values import (
    KB,
    MB,
    Count,
    Delay,
    HttpUrl,
    Paths,
    Port,
    PortOrOff,
    Seconds,
    Size,
    Text,
    TextList,
)
from keepwire.system.sockets import every_address


def default_data_dir() -> Path:
    from platformdirs import user_state_path

    return user_state_path("keepwire")


def _each(parse: Callable[[str], object]) -> After:
    def check(items: tuple[str, ...]) -> tuple[str, ...]:
        for item in items:
            parse(item)
        return items

    return After(check)


def _one_leading_slash(prefix: str) -> str:
    if not prefix.isascii() or set(prefix) & set(" ?#"):
        raise ValueError('expected a path such as "/realtime"')
    return f"/{prefix.strip('/')}".rstrip("/")


_Networks = Annotated[TextList, _each(parse_proxy)]


class Settings(Section):
    host: Text = "127.0.0.1"
    port: PortOrOff = 6001
    listen: Annotated[TextList, _each(parse_listener)] = ()
    path_prefix: Annotated[str, After(_one_leading_slash)] = ""
    trusted_proxies: _Networks = ()
    proxy_protocol: bool = False
    console_host: Text = "127.0.0.1"
    console_port: Port = 6002
    console_tls: bool = False
    console_idle: Seconds = 60
    public_url: HttpUrl | None = None  # Where clients reach the server, for the console's snippets.
    console_url: HttpUrl | None = None  # Where people reach the console, for links.
    billing_url: HttpUrl | None = None
    operator_webhook: HttpUrl | None = field(default=None, repr=False)
    operator_webhook_secret: Text | None = field(default=None, repr=False)
    expiry_warning: Delay = 7 * 86400
    admin_token: Text | None = field(default=None, repr=False)
    data_dir: Path = field(default_factory=default_data_dir)
    workers: Count = 1
    redis: Text | None = field(default=None, repr=False)
    database: Text | None = field(default=None, repr=False)
    webhook_networks: _Networks = ()  # Private ranges that stored apps' webhooks may reach.

    tls_host: Text | None = None
    tls_port: Port | None = None
    tls_cert: Paths = ()
    tls_key: Paths = ()
    domain: Domains = ()
    acme_directory: DirectoryUrl = LETS_ENCRYPT
    acme_contact: Email | None = None
    acme_port: Port = 80
    acme_ca: Path | None = None  # For the directory's own https.
    acme_retry: Seconds = 120  # Doubling from here makes five attempts in the first hour, which is allowed.

    verbose: bool = False
    log_format: Literal["auto", "json", "text"] = "auto"
    send_path: Literal["auto", "io_uring", "c", "python"] = "auto"
    poller: Literal["auto", "selectors"] = "auto"

    ping_interval: Seconds = 30
    pong_timeout: Seconds = 30
    request_timeout: Seconds = 10
    keepalive_timeout: Seconds = 620
    write_timeout: Seconds = 10
    webhook_leave_delay: Delay = 3
    webhook_return_window: Seconds = 30
    hang_timeout: Seconds = 10
    start_timeout: Seconds = 60
    drain_delay: Delay = 1
    drain_window: Delay = 5
    stop_grace: Seconds = 9
    overload_lag: Seconds = 0.25

    max_message_size: Size = 64 * KB
    outbox_size: Size = 1 * MB
    outbox_messages: Count | None = None
    memory_budget: Size | None = None
    outbox_budget: Size | None = None
    inbox_budget: Size | None = None
    cache_budget: Size | None = None

    intake: Intake | None = None
    plans: tuple[Plan, ...] = ()
    accounts: tuple[Account, ...] = ()
    apps: tuple[App, ...] = ()

    @property
    def memory(self) -> MemoryParts:
        total = self.memory_budget or default_budget(self.workers)
        return divide(
            total, self.outbox_budget, self.inbox_budget, self.cache_budget, bool(self.certificates)
        )

    @property
    def certificates(self) -> tuple[CertificateFiles, ...]:
        """The first serves clients that ask for none of their names."""
        given = map(CertificateFiles, self.tls_cert, self.tls_key or self.tls_cert)
        return (*given, ordered_files(self.data_dir)) if self.domain else tuple(given)

    @property
    def tls_address(self) -> tuple[str, int] | None:
        """A domain is there to be reached, so it listens on every address unless it is told otherwise."""
        if not self.certificates:
            return None
        host = self.tls_host or (every_address() if self.domain else self.host)
        return host, DEFAULT_PORT if self.tls_port is None else self.tls_port

    def __post_init__(self) -> None:
        self._check_tls()
        self._check_consistency()

    def _check_tls(self) -> None:
        if self.tls_key and len(self.tls_key) != len(self.tls_cert):
            raise ValueError("tls_key needs one file for each of tls_cert, in the same order")
        if self.tls_port is not None and not self.certificates:
            raise ValueError("tls_port needs tls_cert and tls_key, or a domain")
        if self.port is None and not (self.certificates or self.listen):
            raise ValueError('port = "off" leaves nothing to listen on; set tls_cert, domain or listen')
        if self.tls_address and (port := self.tls_address[1]) and port in (self.port, self.console_port):
            raise ValueError(f"tls_port is {port} too; it needs its own")
        for name, is_on in (
            ("console_tls", self.console_tls),
            ("intake.tls", self.intake and self.intake.tls),
        ):
            if is_on and not self.certificates:
                raise ValueError(f"{name} needs tls_cert and tls_key, or a domain")
        taken = (
            self.port,
            self.console_port,
            self.intake and self.intake.port,
            self.tls_address and self.tls_address[1],
        )
        if self.domain and self.acme_port and self.acme_port in taken:
            raise ValueError(f"acme_port is {self.acme_port} too; a domain needs it for its challenges")
        if self.proxy_protocol and not (self.trusted_proxies or self.listen):
            raise ValueError("proxy_protocol needs trusted_proxies, the addresses that may use it")

    def _check_consistency(self) -> None:
        for what, values in {
            "apps have the id": [app.id for app in self.apps],
            "apps have the key": [app.key for app in self.apps],
            "accounts have the name": [account.name for account in self.accounts],
            "plans have the name": [plan.name for plan in self.plans],
        }.items():
            for value, times in Counter(values).items():
                if times > 1:
                    raise ValueError(f'{times} {what} "{value}"; each needs its own')
        for app in self.apps:
            if app.account and app.account not in {account.name for account in self.accounts}:
                raise ValueError(f'app "{app.id}" names account "{app.account}", which no [[accounts]] has')
        for account in self.accounts:
            if account.plan and account.plan not in {plan.name for plan in self.plans}:
                raise ValueError(
                    f'account "{account.name}" names plan "{account.plan}", which no [[plans]] has'
                )
        if self.port and self.port == self.console_port:
            raise ValueError(f"port and console_port are both {self.port}; each needs its own")
        if self.intake and self.intake.port and self.intake.port in (self.port, self.console_port):
            raise ValueError(f"intake.port is {self.intake.port} too; it needs its own")
        tokens = [token for app in self.apps for token in (*app.intake_tokens, *app.read_tokens)]
        if len(set(tokens)) < len(tokens):
            raise ValueError("a token appears twice in intake_tokens and read_tokens; each use needs its own")
        if self.operator_webhook and not self.operator_webhook_secret:
            raise ValueError("operator_webhook needs operator_webhook_secret, with which it is signed")
        if self.workers > 1 and not self.redis:
            raise ValueError(f"workers = {self.workers} needs redis, through which workers share channels")
        if self.memory_budget and self.memory_budget < MIN_BUDGET:
            raise ValueError(f"memory_budget must be at least {MIN_BUDGET // MB}MB")
        if self.memory_budget and not self.memory.fits:
            raise ValueError(
                "outbox_budget, twice inbox_budget and cache_budget leave too little of memory_budget for "
                "connections and channels; lower them, or leave them out"
            )
        if self.drain_delay + self.drain_window >= self.stop_grace:
            raise ValueError("drain_delay and drain_window together must be shorter than stop_grace")
