"""Loaded through PYTHONPATH by `Server(console=False)`: replaces the console with an idle process.

The real one's imports are about half of the CPU time of every start and every upgrade.
"""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec


def pretend_to_be_the_console():
    import json
    import select
    import signal

    link = json.loads(os.environ["_KEEPWIRE_CHILD"])["link"]
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    try:
        os.write(link, b'{"kind": "ready"}\n')
        while not select.select([link], [], [], 0.2)[0]:  # Readable means that the keeper is gone.
            os.write(link, b'{"kind": "beat"}\n')
    finally:
        os._exit(1)


def load_the_sitecustomize_that_this_one_hides():
    elsewhere = [folder for folder in sys.path if not __file__.startswith(folder + "/sitecustomize")]
    if spec := PathFinder.find_spec("sitecustomize", elsewhere):
        spec.loader.exec_module(module_from_spec(spec))


if sys.orig_argv[-2:] == ["-m", "keepwire.console"]:
    pretend_to_be_the_console()
load_the_sitecustomize_that_this_one_hides()
