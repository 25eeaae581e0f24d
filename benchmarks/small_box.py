"""What TLS connections cost one core, with the kernel's memory, and how many events it then delivers.

Run it under the cap in question, such as with `systemd-run --scope -p MemoryMax=2G`. The load is inside
the cap too. The kernel's part is half the growth of its slabs, since both ends of each socket are here.
"""

import psutil

from benchmarks.rig import begin, show
from benchmarks.shapes import servers
from benchmarks.shapes.__main__ import memory_kb
from benchmarks.shapes.client import Client, Shape
from keepwire.settings.memory import default_budget
from tests.support.server import APP

if __name__ == "__main__":
    options = begin(__doc__, connections=18_000, seconds=4.0)
    count = options.connections
    show("memory_budget under this cap, MB", default_budget(1) // 2**20)
    for audience in (1, 100):
        shape = Shape(count, count // audience, rate=0, seconds=options.seconds, publishers=16, joining=4)
        with servers.keepwire("", True, [APP.config()]) as server:
            at_rest, slabs = memory_kb(server), psutil.virtual_memory().slab
            with Client(shape, server.port, tls=True) as client:
                print(f"\n{count:,} TLS connections, {audience} to a channel")
                show("process KB a connection", (memory_kb(server) - at_rest) / count)
                show("kernel KB a connection", (psutil.virtual_memory().slab - slabs) / 2048 / count)
                counts = client.run()
        show("publishes a second", counts.publishes_a_second)
        show("deliveries a second", counts.deliveries_a_second)
        show("p99, ms", counts.p99_ms)
