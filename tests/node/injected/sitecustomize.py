"""Loaded into a worker through PYTHONPATH, to carry out the fault that tests/node/faults.py has planned."""

import json
import os
import signal
import time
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
    else:
        os.kill(plan["pid"] or os.getpid(), signal.Signals[plan["action"]])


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


if json.loads(os.environ.get("_KEEPWIRE_CHILD", "{}")).get("name", "").startswith("worker"):
    signal.signal(signal.SIGUSR2, spin_for_ever)
    reach("start")
    watch_the_handover()
