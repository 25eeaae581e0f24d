"""Loaded into a worker through PYTHONPATH, to carry out the fault that tests/node/faults.py has planned."""

import json
import os
import select
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

FOLDER = Path(os.environ["TEST_FAULTS"])


def reach(step):
    try:
        plan = json.loads((FOLDER / step).read_text())
    except FileNotFoundError:
        return
    (FOLDER / step).unlink()
    (FOLDER / "partial").write_text(str(os.getpid()))
    (FOLDER / "partial").rename(FOLDER / "reached")
    if plan["action"] == "raise":
        raise RuntimeError("a fault injected by the test")
    if plan["action"] == "exit":
        os.write(2, b"a fault injected by the test\n")
        os._exit(3)
    if plan["action"] == "wait":
        while not (FOLDER / "released").exists():
            time.sleep(0.01)
    elif plan["action"] == "KILL and wait":
        for pid in [os.getppid() if each == "parent" else each for each in plan["pid"]]:
            kill_and_wait(pid)
    else:
        os.kill(plan["pid"] or os.getpid(), signal.Signals[plan["action"]])


def kill_and_wait(pid):
    with suppress(ProcessLookupError):
        handle = os.pidfd_open(pid)
        os.kill(pid, signal.SIGKILL)
        select.select([handle], [], [])


def watch_the_holder():
    """The listeners' parcel has just one batch."""
    from keepwire.system.handover import Taker

    greet, batches, commit = Taker.greet, Taker.batches, Taker.commit

    def watched_greet(*args):
        reach("holder hello")
        return greet(*args)

    def watched_batches(taker):
        for number, batch in enumerate(batches(taker)):
            taker.copies = number
            steps = ("listeners", "final") if batch.final else ("first copy", "later copy")
            reach(f"holder {steps[taker.copies > 0]}")
            yield batch

    def watched_commit(taker):
        reach("holder commit" if taker.copies else "nothing")
        commit(taker)
        reach("holder committed" if taker.copies else "nothing")

    Taker.greet, Taker.batches, Taker.commit = watched_greet, watched_batches, watched_commit


def spin_for_ever(*_):
    (FOLDER / "reached").write_text(str(os.getpid()))
    while True:
        pass


def watch_the_handover():
    from keepwire.system.handover import Taker

    greet, batches, commit = Taker.greet, Taker.batches, Taker.commit

    def watched_greet(*args, **kwargs):
        reach("hello")
        return greet(*args, **kwargs)

    def watched_batches(*args, **kwargs):
        for number, batch in enumerate(batches(*args, **kwargs)):
            reach("final" if batch.final else "later copy" if number else "first copy")
            yield batch

    def watched_commit(*args, **kwargs):
        reach("commit")
        commit(*args, **kwargs)
        reach("committed")

    Taker.greet, Taker.batches, Taker.commit = watched_greet, watched_batches, watched_commit


def watch_the_retiring():
    from keepwire.worker.handover import Giving

    retire = Giving._retire
    Giving._retire = lambda *args, **options: (reach("retire"), retire(*args, **options))


def log_nonces(path):
    """Appends the key, the IV and the number of every record that is sealed, in Python or in C."""
    from keepwire.net import _send
    from keepwire.net.tls import record_layer

    log = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def logged(function, keys_of):
        def call(first, *rest):
            before = [(keys, bytes(keys)) for keys in keys_of(first) if keys and keys[18:20] != b"\0\x40"]
            try:
                return function(first, *rest)
            finally:
                lines = [
                    f"{old[20:64].hex()} {number} {os.getpid()}\n"
                    for new, old in before  # Without the trial at the start, whose records have 64 bytes.
                    for number in range(int.from_bytes(old[:8]), int.from_bytes(new[:8]))
                ]
                os.write(log, "".join(lines).encode())

        return call

    record_layer.seal = logged(record_layer.seal, lambda keys: [keys])
    for name in ("by_ring", "by_loop"):
        setattr(
            _send, name, logged(getattr(_send, name), lambda all: [getattr(w, "keys", None) for w in all])
        )


if "keepwire.holder" in sys.orig_argv:
    watch_the_holder()
if json.loads(os.environ.get("_KEEPWIRE_CHILD", "{}")).get("name", "").startswith("worker"):
    signal.signal(signal.SIGUSR2, spin_for_ever)
    reach("start")
    watch_the_handover()
    if nonces := os.environ.get("TEST_NONCES"):
        watch_the_retiring()
        log_nonces(nonces)
