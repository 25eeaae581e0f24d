"""A FastAPI app on uvicorn that refuses no request during an upgrade.

    python web.py 8000 /tmp/web.sock
    curl 127.0.0.1:8000
    python -m keepwire.upgrade upgrade /tmp/web.sock

The listener moves and the connections drain. Uvicorn's own shutdown closes idle keep-alive
connections at once, which fails any request that is just being sent. So the old process first
answers with `Connection: close`, and shuts down when its clients have moved across by themselves.
"""

import argparse
import asyncio
import contextlib
import os
from collections.abc import AsyncIterator

import uvicorn
import uvloop
from fastapi import FastAPI
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from keepwire.upgrade import AsyncUpgrader

DRAIN_SECONDS = 30


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    # Open pools and warm caches here. If that fails, the old process serves on.
    app.state.upgrader.ready()
    yield


app = FastAPI(lifespan=lifespan)


@app.api_route("/", methods=["GET", "POST"])
async def work(seconds: float = 0) -> dict[str, int]:
    await asyncio.sleep(min(seconds, 10))
    return {"pid": os.getpid()}


def closing_when_retired(app: ASGIApp, upgrader: AsyncUpgrader) -> ASGIApp:
    async def wrapper(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_close(message: Message) -> None:
            if upgrader.outcome and message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), (b"connection", b"close")]
            await send(message)

        await app(scope, receive, send_with_close)

    return wrapper


class Server(uvicorn.Server):
    def capture_signals(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()  # The upgrader handles them.


async def retire(server: Server, upgrader: AsyncUpgrader) -> None:
    await upgrader.wait()
    while not server.started:
        await asyncio.sleep(0.01)
    for accepting in server.servers:
        accepting.close()

    async def hold_while_connected(hold: contextlib.AbstractContextManager[object]) -> None:
        with hold:
            await asyncio.sleep(0.1)  # A client accepted just now is not counted yet.
            while server.server_state.connections:
                await asyncio.sleep(0.1)

    connected = asyncio.create_task(hold_while_connected(upgrader.hold()))
    await upgrader.drain(DRAIN_SECONDS)
    connected.cancel()
    server.should_exit = True


async def serve(port: int, control_socket: str) -> None:
    async with AsyncUpgrader(control_socket=control_socket) as upgrader:
        app.state.upgrader = upgrader
        listener = upgrader.listen_tcp("127.0.0.1", port)
        print(f"process {os.getpid()} serves port {listener.getsockname()[1]}", flush=True)
        config = uvicorn.Config(
            closing_when_retired(app, upgrader),
            lifespan="on",
            backlog=4096,  # Uvicorn calls listen() again, on a socket that both processes share.
            timeout_graceful_shutdown=1,
            access_log=False,
        )
        server = Server(config)
        retiring = asyncio.create_task(retire(server, upgrader))
        await server.serve([listener])
        retiring.cancel()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A FastAPI app that refuses no request in an upgrade.")
    parser.add_argument("port", type=int)
    parser.add_argument("control_socket")
    arguments = parser.parse_args()
    uvloop.run(serve(arguments.port, arguments.control_socket))
