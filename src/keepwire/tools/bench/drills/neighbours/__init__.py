"""One tenant overloads the server in one way after another. A quiet tenant on it must not notice.

`rows` lists the overloads, and `overloads` produces them with the cheap clients of `noisy`. `quiet` is the
other tenant, and `judge` runs each row and compares what that tenant saw with its baseline.
"""

from keepwire.tools.bench.drills.base import Drill
from keepwire.tools.bench.drills.neighbours.judge import run
from keepwire.tools.bench.drills.neighbours.server import start

# `seconds` limits each row, and `load` is a percentage of the full counts.
DRILL = Drill(run, seconds=50, load=100, start=start)
