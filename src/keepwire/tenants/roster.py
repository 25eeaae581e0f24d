"""The store's plans, accounts and apps as a file, so that a worker never waits for a database."""

from collections.abc import Iterator
from pathlib import Path
from typing import Generic, Literal, TypeVar

import msgspec

from keepwire.logs import log
from keepwire.settings.section import Unfit
from keepwire.settings.server import Settings
from keepwire.settings.tenancy import Account, App, Plan
from keepwire.system import files
from keepwire.tenants.directory import Changes, Directory
from keepwire.tenants.policy import AppPolicy

Entry = TypeVar("Entry", App, Account, Plan)


class RosterFile(msgspec.Struct):
    """Each entry is JSON text of its own, so that one can be compared, or be bad, without the others."""

    version: Literal[1]
    revision: str
    plans: dict[str, str]
    accounts: dict[str, str]
    apps: dict[str, str]


def roster_path(settings: Settings) -> Path:
    return settings.data_dir / "run" / "roster.json"


def read_roster(path: Path) -> RosterFile:
    """Raises OSError or ValueError."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=RosterFile)
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from None


def parse_entry(model: type[Entry], name: str, text: str) -> Entry | None:
    """Passes over settings that only a later release knows. Logs an entry that is bad."""
    try:
        return model.load(msgspec.json.decode(text))
    except (Unfit, msgspec.DecodeError) as error:
        log.occasionally("stored entry is invalid", kind=model.__name__, name=name, problem=str(error))
        return None


class Roster:
    def __init__(self, settings: Settings, directory: Directory) -> None:
        self._path = roster_path(settings)
        self._directory = directory
        self._stamp: files.Stamp | None = None
        self.refreshing = False
        self._plans, self._accounts, self._apps = _Entries(Plan), _Entries(Account), _Entries(App)

    def refresh(self) -> list[AppPolicy]:
        """Returns the policies that changed. Costs one `stat` when the file has not."""
        return list(filter(None, self.refresh_in_steps()))

    def refresh_in_steps(self) -> Changes:
        """For a loop that must not stand still. Does nothing while an earlier call is unfinished."""
        if self.refreshing or (roster := self._read_if_changed()) is None:
            return
        self.refreshing = True
        try:
            yield None
            yield from self._plans.update(roster.plans)
            yield from self._accounts.update(roster.accounts)
            yield from self._apps.update(roster.apps)
            yield from self._directory.replace_in_steps(self._plans, self._accounts, self._apps)
        finally:
            self.refreshing = False

    def _read_if_changed(self) -> RosterFile | None:
        stamp = files.stamp(self._path)
        if stamp is None or stamp == self._stamp:
            return None
        try:
            roster = read_roster(self._path)
        except (OSError, ValueError) as error:
            if isinstance(error, ValueError):  # An OSError may pass, as when descriptors have run out.
                self._stamp = stamp
            log.occasionally("roster is unreadable; known apps go on", path=self._path, error=str(error))
            return None
        self._stamp = stamp
        return roster


class _Entries(Generic[Entry]):
    """Validates only what changed. An entry that has turned bad keeps its last good form."""

    def __init__(self, model: type[Entry]) -> None:
        self._model: type[Entry] = model
        self._texts: dict[str, str] = {}
        self._entries: dict[str, Entry] = {}

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._entries.values())

    def update(self, texts: dict[str, str]) -> Iterator[None]:
        for name in self._entries.keys() - texts.keys():
            del self._entries[name]
        for name, text in texts.items():
            if text != self._texts.get(name) and (entry := parse_entry(self._model, name, text)):
                self._entries[name] = entry
            yield
        self._texts = texts
