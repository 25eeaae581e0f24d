"""The server's service in a Compose file: its variables, its settings file and its published ports."""

import glob
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from keepwire.tools.importer.files import text_of
from keepwire.tools.importer.options import Note, Unreadable
from keepwire.tools.importer.variables import Variables

# A default may hold one more reference.
_REFERENCE = re.compile(r"\$(?:(\$)|([A-Za-z_]\w*)|\{(\w+)(?:(:?)([-?+])((?:[^{}]|\{[^{}]*\})*))?\})")
_PORT = re.compile(r"(?:\[?(.*?)\]?:)?(\d+):(\d+)(?:/tcp)?")
_KINDS = {"soketi": r"(^|/)(soketi|pws)([:@]|$)", "sockudo": r"(^|/)sockudo([:@]|$)"}
# Where no image says which service it is, the first of these that any service has.
_SIGNS = r"SOKETI_|SOCKUDO_|DEFAULT_APP_", r"REVERB_APP_", r"PUSHER_APP_"
_LARAVEL_APP = "PUSHER_APP_ID", "PUSHER_APP_KEY", "PUSHER_APP_SECRET"
_AS_NUMBER = "is a number without quotes, which Compose may have rewritten; put it in quotes as it should be"
_NOT_FOLLOWED = "not followed; give the output of `docker compose config` instead"


class _Number(str):
    """Such as 007 or 1e3."""


class _Loader(yaml.SafeLoader):
    """Keeps every value as text, as it was written."""


_Loader.yaml_implicit_resolvers = {}
for _tag, _pattern, _first in (
    ("tag:yaml.org,2002:merge", "<<", "<"),
    ("tag:yaml.org,2002:null", "~|null|", ["~", "n", ""]),
    ("number", r"0\d+|\d+\.\d*0|\d+[eE]\d+", "0123456789"),
):
    _Loader.add_implicit_resolver(_tag, re.compile(rf"(?:{_pattern})\Z"), list(_first))
_Loader.add_constructor("number", lambda _, node: _Number(node.value))


@dataclass
class Service:
    kind: str | None
    neighbours: list[str]  # Names that resolve only on the Compose network.
    variables: Variables = field(default_factory=Variables)
    settings_file: Path | None = None
    ports: dict[int, tuple[str, int]] = field(default_factory=dict)  # Where each is published.
    notes: list[Note] = field(default_factory=list)


def read(path: Path, text: str, wanted: str | None, given: Variables, environ: Mapping[str, str]) -> Service:
    """`given` has the .env files that were named, which beat the one beside the Compose file."""
    try:
        document = yaml.load(text, _Loader)
    except yaml.constructor.ConstructorError:
        raise Unreadable(f"{path}: tags such as !override and !reset are {_NOT_FOLLOWED}") from None
    except yaml.MarkedYAMLError as error:  # Its own message quotes the line.
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise Unreadable(f"{path}: not valid YAML at line {line}: {error.problem}") from None
    except (yaml.YAMLError, RecursionError):
        raise Unreadable(f"{path}: not valid YAML; save the file as UTF-8") from None
    services = document.get("services") if isinstance(document, dict) else None
    if not isinstance(services, dict):
        raise Unreadable(f"{path}: expected a Compose file with `services`")
    known = Variables()
    if (beside := path.with_name(".env")).is_file():
        known.read(beside, text_of(beside), environ, by_docker=True)
    known.update(Variables(dict(environ)))
    known.update(given)
    try:
        return _File(path, {str(name): each or {} for name, each in services.items()}, known).service(wanted)
    except (AttributeError, KeyError, TypeError):
        why = "a service is not as Compose defines it; `docker compose config` says where"
        raise Unreadable(f"{path}: {why}") from None


class _File:
    def __init__(self, path: Path, services: dict[str, Any], known: Variables) -> None:
        self._path, self._services, self._known = path, services, known

    def service(self, wanted: str | None) -> Service:
        name, *others = self._choose(wanted)
        definition = self._services[name]
        service = Service(self._kind(name), list(self._services))
        if service.kind == "reverb" and (project := self._path.with_name(".env")).is_file():
            service.variables.read(project, text_of(project), {})
        elif mounted := self._on_host(definition, "/app/.env"):
            service.variables.read(mounted, text_of(mounted), {})
        service.variables.update(self._variables(definition))
        for other in self._services:  # The back end beside it often has the credentials.
            beside = self._environment(self._services[other])
            if all(map(beside.values.get, _LARAVEL_APP)) and _LARAVEL_APP[0] not in service.variables.values:
                for each in _LARAVEL_APP:
                    service.variables.set(each, beside.values[each], beside.doubts.get(each))
        self._read_command(name, service)
        service.ports = dict(self._ports(definition))
        for other in others:
            if any(
                self._services[other].get(key) != definition.get(key) for key in ("environment", "env_file")
            ):
                reason = f"only the service {name} was read; import another with --service"
                service.notes.append(Note(None, f"services.{other}", reason, action=True))
        service.notes += [Note(None, each, _NOT_FOLLOWED, action=True) for each in self._other_layers(name)]
        return service

    def _other_layers(self, name: str) -> Iterator[str]:
        """What Compose would merge into the service. It reads an override file without being told to."""
        if "extends" in self._services[name]:
            yield f"services.{name}.extends"
        for path in sorted(self._path.parent.glob(f"{glob.escape(self._path.stem)}.override.y*ml")):
            if name in text_of(path):
                yield path.name

    def _choose(self, wanted: str | None) -> list[str]:
        names = list(self._services)
        found = [name for name in names if name == wanted or (not wanted and self._kind(name))]
        for sign in () if wanted else _SIGNS:
            found = found or [
                name
                for name in names
                if any(re.match(sign, each) for each in self._environment(self._services[name]).values)
            ]
        if not found:
            problem = (
                f"no service is called {wanted}" if wanted else "no service is Soketi, Sockudo or Reverb"
            )
            raise Unreadable(f"{self._path}: {problem}; name one with --service (it has: {', '.join(names)})")
        return found

    def _kind(self, name: str) -> str | None:
        definition = self._services[name]
        if "reverb:start" in self._command(definition):
            return "reverb"
        # One that is built has only its name to go by, such as sockudo-node1.
        image = self._expand(definition.get("image") or re.sub(r"[-_]?(node|server)?[-_]?\d*$", "", name))
        return next((kind for kind, pattern in _KINDS.items() if re.search(pattern, image)), None)

    def _command(self, definition: dict[str, Any]) -> str:
        parts = (definition.get(key) or [] for key in ("entrypoint", "command"))
        return self._expand(" ".join(part if isinstance(part, str) else " ".join(part) for part in parts))

    def _read_command(self, name: str, service: Service) -> None:
        definition = self._services[name]
        flags = dict(re.findall(r"--(\w+)[= ]+[\"']?([^\s\"'-][^\s\"']*)", self._command(definition)))
        if service.kind == "reverb":
            for flag in flags.keys() & {"host", "port", "path"}:
                service.variables.set(f"REVERB_SERVER_{flag.upper()}", flags[flag])
        elif "config" in flags:
            service.settings_file = self._on_host(definition, flags["config"])
            if not service.settings_file:
                reason = "this settings file is not beside the Compose file; give it as a source too"
                service.notes.append(Note(None, f"--config {flags['config']}", reason, action=True))
        elif service.kind == "sockudo":
            usual = (self._on_host(definition, f"config/config.{suffix}") for suffix in ("toml", "json"))
            service.settings_file = next(filter(None, usual), None)

    def _on_host(self, definition: dict[str, Any], inside: str) -> Path | None:
        """The file that is mounted there. Both servers' images work in /app."""
        target = PurePosixPath(definition.get("working_dir") or "/app", inside)
        for volume in definition.get("volumes") or ():
            parts = [volume.get("source"), volume.get("target")] if isinstance(volume, dict) else [volume]
            source, _, rest = self._expand(":".join(map(str, parts))).partition(":")
            if rest and target.is_relative_to(mount := rest.partition(":")[0]):
                path = self._path.parent / source / target.relative_to(mount)
                if path.is_file():
                    return path
        return None

    def _variables(self, definition: dict[str, Any]) -> Variables:
        variables, files = Variables(), definition.get("env_file") or []
        for entry in files if isinstance(files, list) else [files]:
            entry = entry if isinstance(entry, dict) else {"path": entry}
            path = self._path.parent / self._expand(entry["path"])
            if path.exists() or entry.get("required") != "false":
                variables.read(path, text_of(path), self._known.values, by_docker=True)
        variables.update(self._environment(definition))
        return variables

    def _environment(self, definition: dict[str, Any]) -> Variables:
        entries, variables = definition.get("environment") or {}, Variables()
        if isinstance(entries, list):
            entries = {
                name: text if sign else None for name, sign, text in (e.partition("=") for e in entries)
            }
        for name, text in entries.items():
            text = f"${{{name}:-}}" if text is None else text  # It is passed on from outside.
            unset: list[str] = []
            value = self._expand(text, unset)
            if unset:
                doubt = (
                    f"refers to {unset[0]}, which is not set and counts as empty; give the .env that has it"
                )
                variables.set(name, value, doubt)
            else:
                variables.set(
                    name, value, _AS_NUMBER if type(text) is _Number else self._known.doubt_behind(text)
                )
        return variables

    def _ports(self, definition: dict[str, Any]) -> Iterator[tuple[int, tuple[str, int]]]:
        for entry in definition.get("ports") or ():
            if isinstance(entry, dict):
                entry = ":".join(entry.get(key) or "" for key in ("host_ip", "published", "target"))
            if port := _PORT.fullmatch(self._expand(entry)):
                yield int(port[3]), (port[1] or "0.0.0.0", int(port[2]))

    def _expand(self, text: str, unset: list[str] | None = None) -> str:
        def replace(match: re.Match[str]) -> str:
            dollar, bare, braced, colon, operator, word = match.groups()
            value = self._known.values.get(bare or braced)
            is_set = bool(value) if colon else value is not None
            if (operator == "-" and not is_set) or (operator == "+" and is_set):
                return self._expand(word, unset)
            if not (is_set or dollar or operator == "+") and unset is not None:
                unset.append(bare or braced)
            return dollar or value or ""

        return _REFERENCE.sub(replace, text)
