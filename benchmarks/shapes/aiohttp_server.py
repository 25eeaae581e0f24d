"""A baseline: signed publishes and public subscriptions on aiohttp and uvloop, and no more."""

import hashlib
import hmac
import os

import uvloop
from aiohttp import WSMsgType, web
from msgspec import json

SECRET = os.environ["APP_SECRET"].encode()
routes = web.RouteTableDef()
audiences = {}


def message(event, data, **fields):
    return json.encode({"event": event, **fields, "data": data})


def is_signed(request, body):
    pairs = sorted(request.query_string.split("&"))
    signed = [pair for pair in pairs if not pair.startswith("auth_signature=")]
    digest = hmac.digest(SECRET, f"POST\n{request.path}\n{'&'.join(signed)}".encode(), "sha256")
    return f"auth_signature={digest.hex()}" in pairs and f"body_md5={hashlib.md5(body).hexdigest()}" in pairs


@routes.post("/apps/{id}/events")
async def publish(request):
    body = await request.read()
    if not is_signed(request, body):
        raise web.HTTPUnauthorized
    event = json.decode(body)
    for channel in event["channels"]:
        payload = message(event["name"], event["data"], channel=channel)
        for socket in audiences.get(channel, ()):
            await socket.send_frame(payload, WSMsgType.TEXT)
    return web.Response(body=b"{}")


@routes.get("/app/{key}")
async def subscribe(request):
    socket = web.WebSocketResponse(compress=False)
    await socket.prepare(request)
    established = message("pusher:connection_established", '{"socket_id":"1.1","activity_timeout":120}')
    await socket.send_frame(established, WSMsgType.TEXT)
    async for frame in socket:
        channel = json.decode(frame.data)["data"]["channel"]
        audiences.setdefault(channel, []).append(socket)
        subscribed = message("pusher_internal:subscription_succeeded", "{}", channel=channel)
        await socket.send_frame(subscribed, WSMsgType.TEXT)
    return socket


if __name__ == "__main__":
    app = web.Application()
    app.add_routes(routes)
    port, loop = int(os.environ["PORT"]), uvloop.new_event_loop()
    web.run_app(app, host="127.0.0.1", port=port, backlog=4096, access_log=None, print=None, loop=loop)
