"""Each server's ways of naming Redis, as one URL of ours."""

from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import IPv6Address
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from keepwire.tools.importer.options import Findings, Options, Unreadable, from_json

_TLS_SCHEMES = ("rediss", "valkeys", "tls", "ssl")
_PLAIN_SCHEMES = ("redis", "valkey", "tcp", "unix", "redis+unix")
_PARTS = ("port", "db", "username", "password")
_IN_QUERY = {"database": "db", "user": "username", "pass": "password"} | {name: name for name in _PARTS}


@dataclass
class _Redis:
    parts: dict[str, str] = field(default_factory=dict)  # The host and _PARTS.
    tls: bool = False
    sentinels: list[str] = field(default_factory=list)
    master: str = "mymaster"
    query: dict[str, str] = field(default_factory=dict)

    def set(self, **parts: str | None) -> None:
        self.parts |= {name: value for name, value in parts.items() if value}

    def read_address(self, address: str | None, setting: str) -> None:
        """A URL, or a host, into which people also write a scheme or a port. What it leaves out stays."""
        if not address or address.startswith("/") or _is_ipv6(address):
            return self.set(host=address)
        try:
            url = urlsplit(address if ":/" in address else f"tcp://{address}")
            port, is_socket = url.port, url.scheme.endswith("unix")
            if url.scheme not in _TLS_SCHEMES + _PLAIN_SCHEMES or not (url.hostname or is_socket):
                raise ValueError
        except ValueError:
            raise Unreadable(f"{setting}: expected a host, or a URL such as redis://host:6379") from None
        query = dict(parse_qsl(url.query))
        self.tls |= url.scheme in _TLS_SCHEMES or query.get("scheme") == "tls"
        self.set(username=unquote(url.username or ""), password=unquote(url.password or ""))
        self.set(host=url.path if is_socket else url.hostname, port=str(port or ""))
        self.set(db=None if is_socket else url.path.strip("/"))
        self.set(**{_IN_QUERY[name]: value for name, value in query.items() if name in _IN_QUERY})
        self.query |= {name: value for name, value in query.items() if name.startswith("ssl_")}
        if url.fragment == "insecure":
            self.query["ssl_cert_reqs"] = "none"
        return None

    def read_sentinels(self, options: Options, *names: str) -> None:
        for each in options.items(*names):
            if not isinstance(each, dict):
                raise Unreadable(f"{options.spelling(*names)}: expected objects with a host and a port")
            self.sentinels.append(_with_port(str(each.get("host") or "localhost"), each.get("port") or 26379))

    def url(self) -> str:
        user, password = (quote(self.parts.get(name, ""), safe="") for name in ("username", "password"))
        login = f"{user}:{password}@" if user or password else ""
        host, db = self.parts.get("host", "127.0.0.1"), self.parts.get("db", "0")
        query = {
            name: value
            for name, value in self.query.items()
            if value and (self.tls if name.startswith("ssl_") else self.sentinels)
        }
        scheme = "rediss" if self.tls else "redis"
        if self.sentinels:
            url = f"{scheme}+sentinel://{login}{','.join(self.sentinels)}/{quote(self.master, safe='')}/{db}"
        elif host.startswith("/"):
            url, query = f"unix://{login}{quote(host)}", {"db": db}
        else:
            url = f"{scheme}://{login}{_with_port(host, self.parts.get('port', 6379))}/{db}"
        return f"{url}?{urlencode(query, safe='/')}" if query else url


def of_reverb(options: Options) -> str:
    """Laravel lays REDIS_URL over the other variables."""
    redis = _Redis(tls=options.text("REDIS_SCHEME") == "tls")
    redis.set(**{name: options.text(f"REDIS_{name.upper()}") for name in _PARTS})
    for name in ("REDIS_HOST", "REDIS_URL"):
        redis.read_address(options.text(name), name)
    return redis.url()


def of_soketi(options: Options, prefix: str, findings: Findings) -> str:
    """ioredis's options: the database's, with the adapter's own over them. Soketi reads no URL."""
    given = options.take_under("database.redis.")
    for name, value in options.take_under(f"{prefix}DB_REDIS_").items():
        given["name" if name == "INSTANCE_NAME" else name] = value
    merged = Options(given)
    for side in ("SUB", "PUB"):
        merged.update(options.take_under(f"adapter.redis.redis{side}Options."))
        variable = f"{prefix}ADAPTER_REDIS_{side}_OPTIONS"
        if not isinstance(own := from_json(options.take(variable), variable) or {}, dict):
            raise Unreadable(f"{variable}: expected an object")
        merged.update(own)
    tls = Options(merged.take_under("tls."))
    redis = _Redis(tls=bool(tls.names()) or merged.take("tls") not in (None, False))
    redis.set(**{name: merged.text(name) for name in _PARTS})
    redis.read_address(merged.text("path", "host"), "the host of Redis")
    redis.read_sentinels(merged, "sentinels")
    redis.master = merged.text("name") or redis.master
    redis.query |= {name: merged.text(name) or "" for name in ("sentinel_username", "sentinel_password")}
    if not tls.flag("rejectUnauthorized", default=True):
        redis.query["ssl_cert_reqs"] = "none"
    for name in tls.unread():
        findings.urge(None, f"Redis's tls.{name}", "see the ssl_ options of `redis` in docs/cluster.md")
    _check_sentinel_tls(
        redis, merged.take("sentinelTLS") is not None or bool(merged.take_under("sentinelTLS.")), findings
    )
    return redis.url()


def of_sockudo(options: Options, findings: Findings) -> str:
    """A URL replaces the database's settings, except those for TLS."""

    def names(name: str) -> tuple[str, str]:
        return f"DATABASE_REDIS_{name.upper().replace('.', '_')}", f"database.redis.{name}"

    redis = _Redis(tls=options.flag(*names("master_tls.enabled")))
    urls = "REDIS_URL", "adapter.redis.redis_pub_options.url"
    options.take("adapter.redis.redis_sub_options.url")
    if url := options.text(*urls):
        redis.read_address(url, options.spelling(*urls))
    else:
        redis.set(**{name: options.text(*names(name)) for name in _PARTS})
        redis.read_address(options.text(*names("host")), options.spelling(*names("host")))
        redis.read_sentinels(options, "database.redis.sentinels")
        redis.master = options.text("database.redis.name") or redis.master
    files = {"ssl_ca_certs": "ca_path", "ssl_certfile": "client_cert_path", "ssl_keyfile": "client_key_path"}
    redis.query |= {
        ours: path for ours, name in files.items() if (path := options.text(*names(f"master_tls.{name}")))
    }
    redis.query |= {
        name: options.text(*names(name)) or "" for name in ("sentinel_username", "sentinel_password")
    }
    if options.flag(*names("master_tls.accept_invalid_certs")):
        redis.query["ssl_cert_reqs"] = "none"
    _check_sentinel_tls(redis, options.flag(*names("sentinel_tls.enabled")), findings)
    return redis.url()


def _check_sentinel_tls(redis: _Redis, on_sentinels: bool, findings: Findings) -> None:
    if redis.sentinels and on_sentinels != redis.tls:
        reason = (
            "keepwire uses TLS for both the sentinels and the master or for neither; the master's was taken"
        )
        findings.urge(None, "redis", reason)


def _with_port(host: str, port: Any) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _is_ipv6(host: str) -> bool:
    with suppress(ValueError):
        return bool(IPv6Address(host))
    return False
