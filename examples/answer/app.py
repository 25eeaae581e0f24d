"""A back end that streams a long answer into a channel, and keeps none of it. See README.md."""

import argparse
import asyncio
import re
import tomllib
import uuid
from pathlib import Path

from aiohttp import web
from pusher import Pusher

HERE = Path(__file__).parent
PUSHER_JS = "https://js.pusher.com/8.4.0/pusher.min.js"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--port", type=int, default=8000)
parser.add_argument("--keepwire-port", type=int, default=6001)
parser.add_argument("--pusher-js", type=Path, help="serve this copy of pusher-js, and not Pusher's own")
parser.add_argument("--lines", type=int, default=99, help="the answer's length")
arguments = parser.parse_args()

keys = tomllib.loads((HERE / "keepwire.toml").read_text())["apps"][0]
pusher = Pusher(
    keys["id"], keys["key"], keys["secret"], ssl=False, host="127.0.0.1", port=arguments.keepwire_port
)
routes = web.RouteTableDef()
writers = set()


async def model():
    """Stands in for a language model. It counts, so that a missing word shows."""
    for number in range(1, arguments.lines + 1):
        for word in (f"{number} ", "squared ", "is ", f"{number**2}. "):
            await asyncio.sleep(0.08)
            yield word


async def write(channel):
    async for word in model():  # One publish at a time, which keeps them in order.
        await asyncio.to_thread(pusher.trigger, channel, "word", {"text": word})
    await asyncio.to_thread(pusher.trigger, channel, "done", {})


@routes.post("/answers")
async def ask(request):
    answer = uuid.uuid4().hex
    writers.add(writer := asyncio.create_task(write(f"private-answer-{answer}")))
    writer.add_done_callback(writers.discard)
    return web.json_response({"id": answer})


@routes.post("/auth")
async def authorize(request):
    """A real app checks here that the answer belongs to the user of this session."""
    form = await request.post()
    if not re.fullmatch(r"private-answer-[0-9a-f]{32}", channel := str(form.get("channel_name"))):
        raise web.HTTPForbidden(text="there is no such answer")
    try:
        return web.json_response(pusher.authenticate(channel, str(form.get("socket_id"))))
    except ValueError as error:
        raise web.HTTPBadRequest(text=str(error)) from None


@routes.get("/")
async def page(request):
    return web.FileResponse(HERE / "index.html")


@routes.get("/settings")
async def settings(request):
    return web.json_response({"key": keys["key"], "port": arguments.keepwire_port})  # Never the secret.


@routes.get("/pusher.js")
async def pusher_js(request):
    if arguments.pusher_js:
        return web.FileResponse(arguments.pusher_js)
    raise web.HTTPFound(PUSHER_JS)


@routes.get("/keepwire.js")
async def add_on(request):
    raise web.HTTPFound(f"http://127.0.0.1:{arguments.keepwire_port}/keepwire.js")


app = web.Application()
app.add_routes(routes)
web.run_app(app, host="127.0.0.1", port=arguments.port)
