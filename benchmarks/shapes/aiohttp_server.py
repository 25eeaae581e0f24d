"""A baseline: signed publishes and public subscriptions on aiohttp and uvloop, and no more."""

import hashlib
import hmac
import os
import ssl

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
    joined = []
    async for frame in socket:
        channel = json.decode(frame.data)["data"]["channel"]
        joined.append(audiences.setdefault(channel, []))
        joined[-1].append(socket)
        subscribed = message("pusher_internal:subscription_succeeded", "{}", channel=channel)
        await socket.send_frame(subscribed, WSMsgType.TEXT)
    for audience in joined:
        audience.remove(socket)
    return socket


if __name__ == "__main__":
    app = web.Application()
    app.add_routes(routes)
    port, loop = int(os.environ["PORT"]), uvloop.new_event_loop()
    tls = None
    if "SSL_ENABLED" in os.environ:
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(os.environ["SSL_CERT_PATH"], os.environ["SSL_KEY_PATH"])
    web.run_app(
        app,
        host="127.0.0.1",
        port=port,
        ssl_context=tls,
        backlog=4096,
        access_log=None,
        print=None,
        loop=loop,
    )
