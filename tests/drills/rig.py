"""Runs drills in this process. The tests of the command itself are in test_command.py."""

from keepwire.tools.bench.drills import running
from keepwire.tools.bench.drills.verdict import Verdict
from keepwire.tools.bench.target import Target

PATIENT = 60  # A --timeout that no busy machine reaches.


class Outcome:
    def __init__(self, verdict, lines):
        self.faults, self.text = verdict.faults, "\n".join(lines)

    def found(self, *words):
        return any(all(word in fault for word in words) for fault in self.faults)


async def drill(name, port=None, **given):
    """Without a port, on a server of its own."""
    lines = []
    verdict = Verdict(lambda line: (print(line), lines.append(line)))
    target = port and Target("127.0.0.1", port, "1", "key", "secret")
    await running.perform(running.find(name), target, {"timeout": PATIENT} | given, verdict)
    assert verdict.checks
    return Outcome(verdict, lines)
