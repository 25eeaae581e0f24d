"""What the blocking and the asyncio upgrader share: options, sockets and signals."""

import contextlib
import signal
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from keepwire.system.launch import launch_command, program_arguments, working_directory
from keepwire.system.sockets import Configure, StrPath, bind_tcp, bind_udp, bind_unix, raise_descriptor_limit

from ._attempt import AttemptOptions
from ._generation import Generation
from ._hooks import Outcome
from ._registry import HasFileno
from ._supervision import Supervision
from ._waiting import Latch


class BaseUpgrader:
    def __init__(
        self,
        *,
        control_socket: StrPath | None = None,
        pid_file: StrPath | None = None,
        upgrade_signals: Iterable[int] = (signal.SIGHUP,),
        stop_signals: Iterable[int] = (signal.SIGTERM, signal.SIGINT),
        partial_stop_signals: Iterable[int] = (),
        timeout: float = 60.0,
        freeze_timeout: float = 2.0,
        max_draining: int = 4,
        command: Sequence[str] | None = None,
        env: Mapping[str, str] | None = None,
        formats: Sequence[int] = (1,),
        version: str = "",
        stub: bool = False,
    ) -> None:
        """Create one in each process, early and on the main thread. Times are in seconds.

        `timeout` is how long a new process may take to call ready(), and `freeze_timeout` how long to
        restore the snapshot. `max_draining` old processes may linger. `command` (by default, the one
        that started us) and `env` (additions) start the new one. `formats` are the versions of your
        state that you can both save and restore. A `stub`, for tests, binds sockets and nothing else.
        """
        if command is not None and (isinstance(command, str) or not command):
            raise ValueError(f"command: expected a list of a program and its arguments, got {command!r}")
        if min(timeout, freeze_timeout, max_draining, len(formats)) <= 0:
            raise ValueError(
                "timeout, freeze_timeout and max_draining must be positive, and formats not empty"
            )
        command = command or [*launch_command(), *program_arguments()]
        options = AttemptOptions(command, working_directory(), env or {}, formats, timeout, freeze_timeout)
        supervision = Supervision(None if stub else pid_file)
        self._generation = generation = Generation(options, version, max_draining, supervision, stub)
        self._registry = generation.registry
        self._previous_handlers: dict[int, Any] = {}
        self._closed = False
        if stub:
            return
        try:
            raise_descriptor_limit()
            self._handle(upgrade_signals, lambda _: generation.request_upgrade())
            self._handle(stop_signals, lambda number: self._stop_by_signal(number, partial=False))
            self._handle(partial_stop_signals, lambda number: self._stop_by_signal(number, partial=True))
            generation.inherit()
            if control_socket:
                generation.control = self.listen_unix(control_socket, mode=0o600)
        except BaseException as error:
            self._close(error)
            raise

    def listen_tcp(
        self, host: str, port: int, *, backlog: int = 4096, configure: Configure | None = None
    ) -> socket.socket:
        """A non-blocking listener, inherited if possible. `configure(sock)` runs before a first bind."""
        return self._registry.listen(
            socket.SOCK_STREAM, (host, port), lambda: bind_tcp(host, port, backlog, configure)
        )

    def listen_udp(self, host: str, port: int, *, configure: Configure | None = None) -> socket.socket:
        return self._registry.listen(socket.SOCK_DGRAM, (host, port), lambda: bind_udp(host, port, configure))

    def listen_unix(
        self,
        path: StrPath,
        *,
        mode: int = 0o600,
        kind: socket.SocketKind = socket.SOCK_STREAM,
        backlog: int = 4096,
        configure: Configure | None = None,
    ) -> socket.socket:
        """Its file stays through upgrades, and is removed at the end of a full stop."""
        absolute = str(working_directory() / path)
        return self._registry.listen(
            kind, absolute, lambda: bind_unix(absolute, mode, backlog, configure, kind)
        )

    def activated(self, name: str) -> list[socket.socket]:
        """The sockets that systemd passed under this FileDescriptorName, to us or to an ancestor."""
        return self._registry.activated(name)

    def pass_on(self, name: str, file: HasFileno) -> None:
        """Offer any open file or socket to the next process, for as long as you keep it open."""
        self._registry.add(f"file:{name}", file)

    def take(self, name: str) -> int | None:
        """Before ready(): the descriptor that the old process passed on, now yours, or None."""
        return self._registry.take(f"file:{name}")

    def datagram_pair(self, name: str) -> tuple[socket.socket | None, socket.socket]:
        """Sockets connected to the previous process, if any, and to the next. They work while it drains."""
        return self._registry.datagram_pair(name)

    @property
    def is_successor(self) -> bool:
        """Whether an upgrade started this process."""
        return self._generation.predecessor is not None

    @property
    def early_state(self) -> tuple[bytes, int] | None:
        """What the old process's prepare() hook returned, and its format."""
        predecessor = self._generation.predecessor
        return (predecessor.early_state, predecessor.format) if predecessor else None

    @property
    def outcome(self) -> Outcome | None:
        """None while this process should take new work."""
        return self._generation.outcome

    def stop(self, *, partial: bool = False) -> None:
        """Abort any upgrade, refuse further ones, and make wait() return. Safe on any thread."""
        self._generation.request_stop(partial)

    def hold(self) -> contextlib.AbstractContextManager[object]:
        """Make drain() wait, from this call until the `with` block that it is given to has ended."""
        hold = contextlib.ExitStack()
        self._generation.holds.add(hold)
        hold.callback(self._generation.holds.discard, hold)
        return hold

    @contextlib.contextmanager
    def _accepting(self, through_stop: bool) -> Iterator[Latch]:
        if not self._generation.loop and not self.outcome and not self._closed:
            raise RuntimeError("call ready() before accept(): until then this process may still be killed")
        if through_stop:
            yield self._generation.retired
        else:
            with self.hold():  # A client just accepted has no hold of its own yet.
                yield self._generation.ended

    def _handle(self, signals: Iterable[int], action: Callable[[int], None]) -> None:
        for number in signals:
            previous = signal.signal(number, lambda number, _: action(number))
            self._previous_handlers.setdefault(number, signal.SIG_DFL if previous is None else previous)

    def _stop_by_signal(self, number: int, partial: bool) -> None:
        if self._generation.loop:
            self.stop(partial=partial)
        else:  # Nobody waits for an outcome yet, and a start that hangs must still be interruptible.
            signal.signal(number, self._previous_handlers[number])
            signal.raise_signal(number)

    def _close(self, error: BaseException | None) -> None:
        self._closed = True
        self._generation.close(error)
        with contextlib.suppress(ValueError):  # Off the main thread.
            for number, handler in self._previous_handlers.items():
                signal.signal(number, handler)
