"""What the running server says of itself."""

from collections.abc import Iterator
from typing import Any

from keepwire import speedups
from keepwire.holder import describe_holder
from keepwire.net.sending import choose
from keepwire.settings.server import Settings
from keepwire.system.control import ask
from keepwire.tools.doctor.finding import Finding

_TIMEOUT = 10


class Server:
    """`status` is empty if none is running. Raises nothing."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._run = settings, settings.data_dir / "run"
        self.status: dict[str, Any] = {}
        self._error: str | None = None
        self._workers: dict[str, dict[str, Any]] = {}
        try:
            answer = ask(self._run / "control.sock", {"command": "status"}, _TIMEOUT)
        except (FileNotFoundError, ConnectionRefusedError):
            return
        except OSError as error:
            answer = {"error": error.strerror or str(error)}
        self._error = answer.get("error")
        self.status = {} if self._error else answer
        for child in self.status.get("children", ()):
            if child["name"].startswith("worker") and child["ready"]:
                self._workers[child["name"]] = self._ask_worker(child["name"])

    @property
    def pid(self) -> int | None:
        return self.status.get("pid")

    @property
    def worker_pids(self) -> list[int]:
        return [each["pid"] for each in self.status.get("children", ()) if each["name"].startswith("worker")]

    @property
    def worker_stats(self) -> list[dict[str, Any]]:
        return list(self._workers.values())

    def check_health(self) -> Iterator[Finding]:
        status, folder = self.status, self._settings.data_dir
        if self._error:
            advice = "Run the doctor as the server's user. If you did, read the server's log."
            yield Finding("problem", "server", f"the one on {folder} cannot be asked: {self._error}", advice)
            return
        if not status:
            advice = "Start it, or name its --config or --data-dir. Until then these are this shell's limits."
            yield Finding("warning", "server", f"none is running on {folder}", advice)
            return
        name = f"keepwire {status['version']}, pid {status['pid']}"
        # The keeper knows only that a worker has started, not that it still serves.
        ailing = [
            f"{worker} does not answer" if "error" in figures else f"{worker} takes no traffic"
            for worker, figures in self._workers.items()
            if not figures.get("ready")
        ]
        if status["ready"] and not ailing:
            yield Finding("ok", "server", f"{name}, is ready")
        else:
            found = f"{name}, is not ready" + (f": {', '.join(ailing)}" if ailing else "")
            yield Finding("problem", "server", found, "See `keepwire status` and the log.")
        if restarted := [
            f"{each['name']} {each['restarts']}" for each in status["children"] if each["restarts"]
        ]:
            advice = "The log says why each one ended. A worker that ends closes its connections."
            yield Finding("problem", "restarts", ", ".join(restarted), advice)
        else:
            yield Finding("ok", "restarts", "none since it started")
        if "error" in (holder := status.get("holder") or {}):
            yield Finding("problem", "holder", holder["error"], "Restart `keepwire hold`.")
        else:
            yield Finding("ok", "holder", describe_holder(holder or None))
        if (last := status["last_upgrade"]) and not last["ok"]:
            advice = "The old code and settings still run. Mend the cause, and run `keepwire upgrade` again."
            yield Finding("warning", "upgrade", f"the last one failed: {last['error']}", advice)

    def check_send_path(self) -> Iterator[Finding]:
        wanted = self._settings.send_path
        try:
            path = self._workers.get("worker-0", {}).get("send_path") or choose(wanted)[0]
        except OSError as error:
            yield Finding("problem", "send path", str(error), 'Set send_path = "auto".')
            return
        if path != "python":
            yield Finding("ok", "send path", "c, without io_uring" if path == "c" else path)
        elif wanted == "python":
            yield Finding("warning", "send path", "python, the slowest", 'Set send_path = "auto".')
        else:
            advice = "Install a C compiler and Python's headers, then install keepwire again."
            yield Finding("warning", "send path", "python, the slowest: the C extension is missing", advice)
        if path != "python" and not speedups.is_compiled:
            found = "checked in Python, which is slower: this interpreter does not share its libcrypto"
            yield Finding("warning", "signatures", found, "Use the system's Python, or one from python.org.")

    def _ask_worker(self, name: str) -> dict[str, Any]:
        try:
            return ask(self._run / f"{name}.sock", {"command": "stats", "apps": []}, _TIMEOUT)
        except OSError as error:
            return {"error": str(error)}
