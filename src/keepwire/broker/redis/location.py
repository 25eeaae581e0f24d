"""Where Redis is, from its URL."""

import re
import ssl
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, unquote, urlsplit

from keepwire.system.trust import TOO_STRICT, client_context

if TYPE_CHECKING:  # A URL can be checked without the extra.
    from redis.asyncio import Redis, Sentinel

TIMEOUT = 2.0
_SCHEMES = {
    "valkey": "redis",
    "valkeys": "rediss",
    "tcp": "redis",
    "tls": "rediss",
}  # The last are Laravel's.
_OPTIONS = {"db", "username", "password", "sentinel_username", "sentinel_password"}
_OPTIONS |= {"ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_cert_reqs", "ssl_check_hostname"}
_CHOICES = {"ssl_cert_reqs": ("required", "optional", "none"), "ssl_check_hostname": ("true", "false")}
_FORMS = (
    "expected redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], the same with rediss:// for TLS, unix:///PATH, "
    "or redis+sentinel://[[USER]:PASSWORD@]HOST:PORT,HOST:PORT/MASTER[/DB]"
)


@dataclass(frozen=True)
class Location:
    hosts: list[tuple[str, int]]  # Redis itself, or its sentinels.
    path: str | None
    master: str | None
    db: int
    tls: bool
    username: str | None
    password: str | None = field(repr=False)
    options: dict[str, str] = field(repr=False)

    @classmethod
    def parse(cls, url: str) -> "Location":
        """Raises ValueError, which never repeats the URL: it may hold a password."""
        parts = urlsplit(url.replace("[", "%5B").replace("]", "%5D"))  # It would refuse several IPv6 hosts.
        scheme, _, sentinel = parts.scheme.partition("+")
        scheme = _SCHEMES.get(scheme, scheme)
        options = dict(parse_qsl(parts.query))
        if options.keys() - _OPTIONS:  # Not named, since it may be the end of a password.
            raise ValueError(
                f"expected no option but {', '.join(sorted(_OPTIONS))}; is a password's ? escaped?"
            )
        if scheme != "rediss" and any(name.startswith("ssl_") for name in options):
            raise ValueError("expected rediss:// with the ssl_ options")
        for name in options.keys() & _CHOICES.keys():
            options[name] = options[name].lower().removeprefix("cert_")
            if options[name] not in _CHOICES[name]:
                raise ValueError(f"expected {name} to be one of {', '.join(_CHOICES[name])}")
        login, _, netloc = parts.netloc.rpartition("@")
        username, _, password = login.partition(":")
        path = [] if scheme == "unix" else [unquote(part) for part in parts.path.split("/") if part]
        try:
            if scheme not in ("redis", "rediss", "unix") or sentinel not in ("", "sentinel"):
                raise ValueError
            master = path.pop(0) if sentinel else None
            (db,) = map(int, path or [options.get("db", "0")])
            hosts = [
                _host(each, 26379 if sentinel else 6379) for each in netloc.split(",") if scheme != "unix"
            ]
            if db < 0 or (len(hosts) > 1 and not sentinel) or not (hosts or parts.path):
                raise ValueError
        except (ValueError, IndexError):
            raise ValueError(_FORMS) from None
        socket_path = unquote(parts.path) if scheme == "unix" else None
        credentials = (
            unquote(username) or options.get("username"),
            unquote(password) or options.get("password"),
        )
        return cls(hosts, socket_path, master, db, scheme == "rediss", *credentials, options)

    @property
    def checks_certificate(self) -> bool:
        return self.options.get("ssl_cert_reqs") != "none"

    @property
    def _checks_name(self) -> bool:
        return self.checks_certificate and self.options.get("ssl_check_hostname") != "false"

    def explain(self, error: Exception) -> str:
        """A refused login, without its password: Redis repeats a command that it does not know."""
        text = str(error)
        if "unknown command" in text.lower() or text.startswith("NOPROTO"):
            return "expected Redis 6.2 or later, and this one, or a proxy before it, does not know HELLO 3"
        for password in filter(None, (self.password, self.options.get("sentinel_password"))):
            text = re.sub(rf"(?<![\w-]){re.escape(password)}(?![\w-])", "PASSWORD", text)
        return text

    def ssl_context(self) -> ssl.SSLContext | None:
        if not self.tls:
            return None
        context = client_context(self.options.get("ssl_ca_certs"))
        context.check_hostname = self._checks_name
        context.verify_mode = ssl.CERT_REQUIRED if self.checks_certificate else ssl.CERT_NONE
        if certificate := self.options.get("ssl_certfile"):
            context.load_cert_chain(certificate, self.options.get("ssl_keyfile"))
        return context

    def sentinel(self) -> "Sentinel":
        from redis.asyncio import Sentinel

        login = {name: self.options.get(f"sentinel_{name}") for name in ("username", "password")}
        quick = {"socket_timeout": 0.5, "socket_connect_timeout": 0.5, "retry": None}
        return Sentinel(self.hosts, sentinel_kwargs=self._transport() | login | quick)

    def client(self) -> "Redis":
        from redis.asyncio import Redis

        options: dict[str, Any] = self._transport() | {
            "db": self.db,
            "username": self.username,
            "password": self.password,
        }
        if self.master:
            return self.sentinel().master_for(self.master, **options)  # type: ignore[no-any-return]
        if self.path:
            return Redis(unix_socket_path=self.path, **options)
        return Redis(host=self.hosts[0][0], port=self.hosts[0][1], **options)

    def _transport(self) -> dict[str, Any]:
        tls = {name: value for name, value in self.options.items() if name.startswith("ssl_")} | {
            "ssl": True,
            "ssl_cert_reqs": "required" if self.checks_certificate else "none",
            "ssl_check_hostname": self._checks_name,
            "ssl_exclude_verify_flags": [TOO_STRICT],
        }
        return {"socket_timeout": TIMEOUT, "socket_connect_timeout": TIMEOUT, **(tls if self.tls else {})}


def connect(url: str) -> "Redis":
    """An ordinary client, for code that is not on the hot path."""
    return Location.parse(url).client()


def _host(text: str, default_port: int) -> tuple[str, int]:
    parts = urlsplit(f"//{unquote(text)}")
    if not parts.hostname:
        raise ValueError
    return parts.hostname, parts.port or default_port
