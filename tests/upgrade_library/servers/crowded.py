"""A handover by a user other than root, whose allowance of descriptors in flight is used up."""

import asyncio
import os
import resource
import socket
import threading
import time

from keepwire.system.giver import Giver
from keepwire.system.handover import Taker, open_ends
from keepwire.system.packets import close_all


def crowd():
    """Use up the allowance until the giver has been refused."""
    ends = socket.socketpair()
    socket.send_fds(ends[0], [b"."], [1] * 200)

    def relieve():
        while not giver._socket.too_many_fds:
            time.sleep(0.001)
        print("crowded")
        for end in ends:
            end.close()

    threading.Thread(target=relieve, daemon=True).start()


def take():
    taker.greet([1], {})
    for batch in taker.batches():
        print(sum(os.fstat(fd).st_ino == os.fstat(1).st_ino for fd in batch.fds))
        close_all(batch.fds)
    taker.commit()


async def give():
    await giver.greet([1])
    crowd()
    fds = [os.dup(1) for _ in range(20)]
    asyncio.get_running_loop().call_soon(close_all, fds)  # Runs when copy() first suspends.
    await giver.copy(b"", fds)
    crowd()
    giver.finish(b"", [1] * 20, 20)
    print("committed")


if os.geteuid() == 0:
    os.setuid(60_000 + os.getpid() % 5000)
resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
old, new = open_ends()
giver, taker = Giver(old), Taker(new, 20)
threading.Thread(target=take, daemon=True).start()
asyncio.run(give())
