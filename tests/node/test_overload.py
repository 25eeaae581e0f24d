import asyncio

import psutil
import pytest

from tests.support.client import handshake
from tests.support.waiting import eventually


@pytest.mark.slow
async def test_a_node_that_stays_late_sheds_connects_first_and_publishes_last_and_recovers(
    serve, connect, open_socket
):
    server = serve({"overload_lag": 0.05}, console=False)
    worker, api = psutil.Process(server.worker_pid), server.api()
    client = await connect(server)
    await client.subscribe("a")

    async def starve():
        """As a machine does that gives the worker a sliver of its time."""
        try:
            while True:
                worker.suspend()
                await asyncio.sleep(0.25)
                worker.resume()
                await asyncio.sleep(0.03)
        finally:
            worker.resume()

    async def statuses():
        sockets = [await open_socket(server) for _ in range(4)]
        requests = [handshake(server.app), api.wire("GET", "channels"), api.publish_wire("b")]
        for sock, request in zip(sockets, [*requests, b"GET /up HTTP/1.1\r\n\r\n"], strict=True):
            await sock.write(request)
        answers = [await sock.response() for sock in sockets]
        for sock, answer in zip(sockets, answers, strict=True):
            assert answer.status != 503 or (answer.cause, "Retry-After" in answer.headers) == (
                "overloaded",
                True,
            )
            sock.abort()
        return tuple(answer.status for answer in answers)

    starving, seen = asyncio.create_task(starve()), {}
    try:
        async with asyncio.timeout(60):
            while (503, 503, 503, 200) not in seen:
                seen[await statuses()] = None
    finally:
        starving.cancel()
    assert list(seen)[-3:] == [(503, 200, 200, 200), (503, 503, 200, 200), (503, 503, 503, 200)]

    async def recovered():
        return await statuses() == (101, 200, 200, 200)

    await eventually(recovered, 60)
    await api.publish("a")
    await client.expect("e")
    assert (await api.get("stats"))["refusals"]["overloaded"] >= 6
    assert "overload" in server.logs
