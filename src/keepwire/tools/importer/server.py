"""The server's own settings: those that Soketi and Sockudo spell alike, and the file for the result."""

import json
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from ipaddress import ip_address
from typing import Any

from pydantic import ValidationError

from keepwire.broker.redis.location import Location
from keepwire.settings.errors import explain
from keepwire.settings.server import Settings
from keepwire.tools.importer.compose import Service
from keepwire.tools.importer.options import Findings, Options


def read_listener(options: Options, prefix: str, findings: Findings) -> None:
    """Those servers listen on every address unless told, and keepwire only on loopback."""
    findings.server.setdefault("host", options.text(f"{prefix}HOST", "host") or "0.0.0.0")
    findings.server.setdefault("port", int(options.number(f"{prefix}PORT", "port") or 6001))
    if options.take(f"{prefix}DEBUG", "debug") in (True, "1", "true"):
        findings.server["verbose"] = True
    files = f"{prefix}SSL_CERT", "SSL_CERT_PATH", "ssl.certPath"
    if options.text(*files) and options.flag(
        "SSL_ENABLED", "ssl.enabled", default="ssl.cert_path" not in options.names()
    ):
        reason = "that port spoke TLS, and keepwire's does not until you set tls_cert, tls_key and tls_port"
        findings.urge(None, options.spelling(*files), reason)


def uses_redis(options: Options, prefix: str, findings: Findings) -> bool:
    names = f"{prefix}ADAPTER_DRIVER", "adapter.driver"
    adapter = (options.text(*names) or "local").strip().lower()
    if adapter == "redis" and options.flag(
        f"{prefix}ADAPTER_REDIS_CLUSTER_MODE", "adapter.redis.cluster_mode"
    ):
        adapter = "redis-cluster"
    if adapter not in ("local", "redis"):
        reason = (
            f"keepwire has no {adapter} adapter, so each node runs alone until you set `redis` to one master"
        )
        findings.urge(None, options.spelling(*names), reason)
    return adapter == "redis"


def keeps_apps_in_settings(options: Options, prefix: str, findings: Findings) -> bool:
    names = f"{prefix}APP_MANAGER_DRIVER", "app_manager.driver"
    driver = (options.text(*names) or "array").strip().lower()
    if driver not in ("array", "memory"):
        reason = f"the apps are in {driver}; give its URL, a dump, or a CSV or JSON list of them too"
        findings.apps_elsewhere = options.spelling(*names), reason
    return driver in ("array", "memory")


def settle(findings: Findings, services: list[Service]) -> None:
    """Leaves in `findings.server` only what `keepwire check` accepts on this machine."""
    settings = findings.server
    for service in services:
        if published := service.ports.get(settings.get("port", 0)):  # Where clients connect.
            settings["host"], settings["port"] = published
    for name, value in list(settings.items()):
        if problem := _problem(name, value):
            findings.set_aside[name] = settings.pop(name)
            findings.urge(None, name, f"{problem}; it is written as a comment, and has no effect")
    if settings.get("port") == Settings.model_fields["console_port"].default:
        settings["console_port"] = settings["port"] + 10
    if "redis" in settings:
        _note_inner_names(Location.parse(settings["redis"]).hosts, services, findings)


def _problem(name: str, value: Any) -> str | None:
    try:
        Settings.model_validate({"console_port": 0, name: value})
        if name == "host" and value != "localhost":
            ip_address(value)
        if name == "redis":
            Location.parse(value).ssl_context()
    except ValidationError as error:
        return explain(error, Settings)[0][1]
    except OSError as error:
        return f"a certificate for it cannot be read here ({error.strerror})"
    except ValueError as error:
        return "expected an address of this machine" if name == "host" else str(error)
    if name == "redis" and not (find_spec("redis") and find_spec("hiredis")):
        return 'it needs the extra of that name: pip install ".[redis]" in a checkout'
    return None


def _note_inner_names(hosts: Iterable[tuple[str, int]], services: list[Service], findings: Findings) -> None:
    for host, _ in hosts:
        if any(host in service.neighbours for service in services):
            findings.urge(None, "redis", f"the host {host} is known only inside that Compose project")


def as_toml(settings: Mapping[str, Any], set_aside: Mapping[str, Any]) -> str:
    lines = [f"{name} = {json.dumps(value)}\n" for name, value in settings.items()]
    return "".join(lines + [f"# {name} = {json.dumps(value)}\n" for name, value in set_aside.items()])
