"""Starting the code that is installed now, which need not be the code that is running."""

import contextlib
import os
import re
import signal
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from keepwire.system.errors import UpgradeError

# One word of the interpreter's options: any flags, then perhaps an option that takes a value.
_OPTION = re.compile(r"-[^-cmWX]*(?:(?P<option>[cmWX])(?P<value>.*))?", re.DOTALL)


def launch_command() -> list[str]:
    """The command, without the program's arguments, that will reach the code installed later.

    Its paths are absolute but unresolved, so that a `current` symlink is followed afresh each time.
    Call it at start-up, while $PWD and $PATH still lead to this process's own files.
    """
    interpreter, *words = sys.orig_argv
    count, has_script = _launcher_length(words)
    if not has_script:
        return [_locate(interpreter), *words[:count]]
    options, script = words[: count - 1], working_directory() / words[count - 1]
    if _launches_itself(script, [interpreter, *options]):
        return [str(script)]  # Its shebang names one release's interpreter; the next has its own.
    return [_locate(interpreter), *options, str(script)]


def program_arguments() -> list[str]:
    """The arguments that followed launch_command(), whatever has been done to sys.argv."""
    words = sys.orig_argv[1:]
    return words[_launcher_length(words)[0] :]


def working_directory() -> Path:
    """The working directory as the shell spelled it, symlinks included."""
    spelled = Path(os.environ.get("PWD", ""))
    with contextlib.suppress(OSError):
        if spelled.is_absolute() and spelled.samefile("."):
            return spelled
    return Path.cwd()


def _launcher_length(words: Sequence[str]) -> tuple[int, bool]:
    """How many of the interpreter's arguments select the program, and whether the last is a script."""
    index = 0
    while index < len(words):
        word = words[index]
        index += 1
        if not word.startswith("-"):
            return index, True
        if word == "--check-hash-based-pycs":
            index += 1
        elif (match := _OPTION.fullmatch(word)) and match["option"]:
            index += not match["value"]
            if match["option"] in "cm":
                break
    return index, False


def _locate(interpreter: str) -> str:
    import shutil  # Not for the keeper, since it brings three compressors with it.

    found = shutil.which(interpreter)
    with contextlib.suppress(OSError):
        # Compare folders: every virtualenv's interpreter is a link to the same file.
        if found and Path(found).parent.samefile(Path(sys.executable).parent):
            return str(working_directory() / found)
    return sys.executable


def _launches_itself(script: Path, launcher: Sequence[str]) -> bool:
    try:
        with script.open("rb") as file:
            # Where a shebang cannot hold the path, pip puts it on the second line, for /bin/sh.
            head = os.fsdecode(file.readline(4096) + file.readline(4096))
    except OSError:
        return False
    named = all(re.search(rf"""[!\s"']{re.escape(word)}[\s"']""", head) for word in launcher)
    return named and head.startswith("#!") and os.access(script, os.X_OK)


def spawn(
    command: Sequence[str],
    pass_fds: Iterable[int],
    env: Mapping[str, str] | None = None,
    streams: Mapping[int, int] = {},
) -> int:
    """Start `command` and return its PID. It gets the standard streams and `pass_fds`, nothing else.

    `streams` maps a standard stream's number to a descriptor to put in its place.
    """
    passed = set(pass_fds)
    try:
        with Path(os.devnull).open("rb") as placeholder:
            spare = placeholder.fileno()
            actions: list[tuple[int, ...]] = [(os.POSIX_SPAWN_DUP2, fd, to) for to, fd in streams.items()]
            for fd in passed:  # There and back clears close-on-exec, in the child alone, with any libc.
                actions += [(os.POSIX_SPAWN_DUP2, fd, spare), (os.POSIX_SPAWN_DUP2, spare, fd)]
            actions += [(os.POSIX_SPAWN_CLOSE, fd) for fd in {spare, *_inheritable_fds()} - passed]
            return os.posix_spawnp(
                command[0],
                list(command),
                os.environ if env is None else env,
                file_actions=actions,
                setsigmask=(),
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # Python ignores these two.
            )
    except OSError as error:
        raise UpgradeError(f"cannot start {command[0]}: {error.strerror}") from error


def _inheritable_fds() -> list[int]:
    found = []
    with contextlib.suppress(FileNotFoundError), os.scandir("/dev/fd") as entries:
        for entry in entries:
            with contextlib.suppress(OSError):
                if (fd := int(entry.name)) > 2 and os.get_inheritable(fd):
                    found.append(fd)
    return found


def name_descriptors(fds: Iterable[int]) -> str:
    """The value of an environment variable by which a child finds `fds` with take_descriptors()."""
    return ",".join(f"{fd}:{os.fstat(fd).st_ino}" for fd in fds)


def take_descriptors(variable: str) -> list[int]:
    """The descriptors that `variable` names; none if it has merely leaked down from an ancestor."""
    value = os.environ.pop(variable, "")
    with contextlib.suppress(ValueError, OSError):
        fds = [int(item.partition(":")[0]) for item in value.split(",")]
        if name_descriptors(fds) == value:
            for fd in fds:
                os.set_inheritable(fd, False)
            return fds
    return []


def describe_exit(wait_status: int) -> str:
    """A status from os.waitpid() in words, to follow the name of the process."""
    code = os.waitstatus_to_exitcode(wait_status)
    if code >= 0:
        return f"exited with status {code}"
    try:
        return f"was killed by {signal.Signals(-code).name}"
    except ValueError:
        return f"was killed by signal {-code}"
