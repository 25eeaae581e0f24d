"""Structured logs on standard error, in the standard library alone because the keeper writes them too.

A log pipe that nobody reads must not stop a worker, so lines pass through a bounded queue to a thread.
"""

import json
import logging
import queue
import re
import sys
import threading
import time
import traceback
from contextlib import suppress
from typing import Any

_BARE = re.compile(r"[\w.:/@,+-]+", re.ASCII)
_QUEUED_LINES = 10_000
_HELD_KINDS = 2000


class Log:
    """`log.info("client connected", app=...)`: a fixed phrase, with everything that varies in fields."""

    def __init__(self) -> None:
        self.dropped = 0
        self._process = ""
        self._as_json = False
        self._lines: queue.Queue[str] | None = None
        self._held: dict[tuple[str, object], tuple[float, int]] = {}

    def configure(self, process: str, log_format: str, *, background: bool = True) -> None:
        self._process = process
        self._as_json = log_format == "json" or (log_format == "auto" and not sys.stderr.isatty())
        logging.basicConfig(level=logging.WARNING, handlers=[_LibraryHandler()], force=True)
        if background:
            self._lines = queue.Queue(_QUEUED_LINES)
            threading.Thread(target=self._write_queued, args=(self._lines,), name="log", daemon=True).start()

    def info(self, event: str, /, **fields: Any) -> None:
        self._emit("info", event, fields)

    def warning(self, event: str, /, **fields: Any) -> None:
        self._emit("warning", event, fields)

    def error(self, event: str, /, **fields: Any) -> None:
        self._emit("error", event, fields)

    def exception(self, event: str, /, **fields: Any) -> None:
        if self._is_due(event, fields, 1):
            self._emit("error", event, {**fields, "traceback": traceback.format_exc()})

    def occasionally(self, event: str, /, **fields: Any) -> None:
        """A warning at most every ten seconds for each `app`. `repeats` counts those held back since."""
        if self._is_due(event, fields, 10):
            self._emit("warning", event, fields)

    def flush(self, timeout: float = 1.0) -> None:
        if lines := self._lines:
            with lines.all_tasks_done:
                lines.all_tasks_done.wait_for(lambda: not lines.unfinished_tasks, timeout)

    def _is_due(self, event: str, fields: dict[str, Any], interval: float) -> bool:
        now, kind = time.monotonic(), (event, fields.get("app"))
        if kind not in self._held and len(self._held) >= _HELD_KINDS:
            del self._held[next(iter(self._held))]
        due, repeats = self._held.get(kind, (0.0, 0))
        self._held[kind] = (due, repeats + 1) if now < due else (now + interval, 0)
        if repeats:
            fields["repeats"] = repeats
        return now >= due

    def _emit(self, level: str, event: str, fields: dict[str, Any]) -> None:
        seconds, ms = divmod(time.time_ns() // 1_000_000, 1000)
        stamp = time.strftime(f"%Y-%m-%dT%H:%M:%S.{ms:03}+00:00", time.gmtime(seconds))
        if self._as_json:
            head = {"time": stamp, "level": level, "process": self._process, "message": event}
            line = json.dumps(head | fields, default=str)
        else:
            line = f"{stamp[11:23]} {level:<7} {self._process:<8} {event}{_as_text(fields)}"
        if self._lines is None:
            _write(line)
            return
        try:
            self._lines.put_nowait(line)
        except queue.Full:
            self.dropped += 1

    @staticmethod
    def _write_queued(lines: "queue.Queue[str]") -> None:
        while True:
            _write(lines.get())
            lines.task_done()


def _write(line: str) -> None:
    with suppress(OSError, ValueError):
        sys.stderr.write(line + "\n")
        sys.stderr.flush()


def _as_text(fields: dict[str, Any]) -> str:
    """Quotes values, so that a user's text can neither forge a line nor steer a terminal."""
    text = ""
    for name, value in fields.items():
        if name == "traceback":
            text += "".join(f"\n    {line.encode('unicode_escape').decode()}" for line in value.splitlines())
        else:
            text += f" {name}={value if _BARE.fullmatch(str(value)) else json.dumps(value, default=str)}"
    return text


class _LibraryHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        fields = {"library": record.name, "detail": record.getMessage()}
        if record.exc_info and record.exc_info[1]:
            fields["traceback"] = "".join(traceback.format_exception(record.exc_info[1]))
        (log.error if record.levelno >= logging.ERROR else log.warning)("library message", **fields)


log = Log()
