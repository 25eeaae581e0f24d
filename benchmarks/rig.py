"""What the benchmarks share: the server on core 0, the load on core 1, and figures beside their targets."""

import argparse
import os
import signal
import sys
from dataclasses import replace
from statistics import median

from keepwire.system.sockets import raise_descriptor_limit
from keepwire.tools.bench.target import Target
from tests.support.server import Server
from tests.support.tls import CA_FILE, certificate
from tests.support.waiting import wait_until

ON_SERVER_CORE = ("taskset", "-c", "0")
LOAD_CORE = 1


def begin(doc, **defaults):
    """Parses one option for each default, and moves this process to the load's core."""
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in defaults.items():
        flag = f"--{name.replace('_', '-')}"
        if default is False:
            parser.add_argument(flag, action="store_true")
        else:
            parser.add_argument(flag, type=type(default), default=default, help=f"default: {default}")
    options = parser.parse_args()
    if not {0, LOAD_CORE} <= os.sched_getaffinity(0):
        sys.exit("the benchmarks need cores 0 and 1")
    os.sched_setaffinity(0, {LOAD_CORE})
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Leave no server behind.
    raise_descriptor_limit()
    return options


class PinnedServer(Server):
    """Sheds load as the product does by default, and counts as started only once the console has."""

    def __init__(self, tls=False, **config):
        super().__init__({"overload_lag": None} | config, wrapper=ON_SERVER_CORE)
        if tls:
            self.configure(**certificate(self.folder))

    def start(self):
        super().start()
        wait_until(lambda: all(child["ready"] for child in self.status()["children"]), 60)
        return self

    def target(self, app=None):
        app = app or self.app
        if self.tls_address:
            return replace(Target.parse(self.tls_address, app.id, app.key, app.secret, True), ca_file=CA_FILE)
        return Target(self.host, self.port, app.id, app.key, app.secret)


def alternating(arms, rounds):
    """Each round runs every arm, in the order opposite to the round before, so that drift cancels."""
    for number in range(rounds):
        yield from reversed(arms) if number % 2 else arms


def median_ratio(ours, theirs):
    return median(one / other for one, other in zip(ours, theirs, strict=True))


def show(label, value):
    print(f"{label:<62}{_number(value):>12}")


def show_rounds(label, values):
    print(f"{label:<62}{_number(median(values)):>12}   of {' '.join(map(_number, values))}")


def _number(value):
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 100 else f"{value:.2f}"


class Scorecard:
    def __init__(self):
        self.missed = 0

    def at_most(self, label, value, target):
        self._judge(label, value, f"at most {_number(target)}", value <= target)

    def at_least(self, label, value, target):
        self._judge(label, value, f"at least {_number(target)}", value >= target)

    def faultless(self, tally):
        self.at_most("connections refused or closed", tally.failed("connect") + tally.failed("dropped"), 0)
        self.at_most("failed publishes", tally.failed("publish"), 0)
        self.at_most("events lost, repeated or reordered", tally.failed("delivery"), 0)
        self.at_least("deliveries checked", tally.received, max(1, tally.expected))
        for key, count in tally.failures.items():
            print(f"  {count:,} x {', '.join(key)}: {tally.samples[key]!r}")
        if tally.strain:
            print(f"  warning: {tally.strain}")

    def exit(self):
        sys.exit(f"targets missed: {self.missed}" if self.missed else 0)

    def _judge(self, label, value, target, met):
        self.missed += not met
        print(f"{label:<62}{_number(value):>12}   {target:<20}{'met' if met else 'MISSED'}")
