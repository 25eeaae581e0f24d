"""A chat room's back end: it says who may join, and publishes what they write. See README.md."""

import argparse
import asyncio
import os
import uuid
from pathlib import Path

from aiohttp import web
from pusher import Pusher

ROOM = "presence-chat"
PUSHER_JS = "https://js.pusher.com/8.4.0/pusher.min.js"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--port", type=int, default=8000)
parser.add_argument("--keepwire-port", type=int, default=6001)
parser.add_argument("--pusher-js", type=Path, help="serve this copy of pusher-js, and not Pusher's own")
arguments = parser.parse_args()

try:
    app_id, key, secret = (os.environ[f"KEEPWIRE_APP_{part}"] for part in ("ID", "KEY", "SECRET"))
except KeyError as missing:
    parser.error(f"set {missing} to what `keepwire serve` uses")
pusher = Pusher(app_id, key, secret, host="127.0.0.1", port=arguments.keepwire_port, ssl=False)

routes = web.RouteTableDef()


@routes.get("/")
async def page(request):
    return web.FileResponse(Path(__file__).with_name("index.html"))


@routes.get("/pusher.js")
async def pusher_js(request):
    if arguments.pusher_js:
        return web.FileResponse(arguments.pusher_js)
    raise web.HTTPFound(PUSHER_JS)


@routes.get("/settings")
async def settings(request):
    return web.json_response({"key": key, "port": arguments.keepwire_port})  # Never the secret.


@routes.post("/auth")
async def authorize(request):
    """Anyone may join under any name. A real app takes the user from its own session here."""
    form = await request.post()
    member = {"user_id": uuid.uuid4().hex, "user_info": {"name": field(form, "name", 30)}}
    try:
        return web.json_response(pusher.authenticate(ROOM, field(form, "socket_id", 50), member))
    except ValueError as error:
        raise web.HTTPBadRequest(text=str(error)) from None


@routes.post("/messages")
async def post_message(request):
    form = await request.post()
    message = {"name": field(form, "name", 30), "text": field(form, "text", 500)}
    await asyncio.to_thread(pusher.trigger, ROOM, "message", message)
    return web.Response(status=204)


def field(form, name, longest):
    value = form.get(name)
    if not isinstance(value, str) or not 0 < len(value.strip()) <= longest:
        raise web.HTTPBadRequest(text=f"{name} must have 1 to {longest} characters")
    return value.strip()


app = web.Application()
app.add_routes(routes)
web.run_app(app, host="127.0.0.1", port=arguments.port)
