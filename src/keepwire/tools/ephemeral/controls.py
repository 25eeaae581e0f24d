"""What a test in any language asks of the server, about its first app. docs/testing.md lists the routes."""

from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec import DecodeError, json

from keepwire.net.stream_link import StreamLink
from keepwire.protocol.signing import sign
from keepwire.tools.ephemeral.server import Ephemeral


class Controls:
    def __init__(self, server: Ephemeral) -> None:
        self._server = server

    def application(self, prefix: str) -> web.Application:
        @web.middleware
        async def in_turn(request: web.Request, handler: Handler) -> web.StreamResponse:
            await request.read()
            async with self._server.at_rest():
                return await handler(request)

        application = web.Application(middlewares=[in_turn])
        application.router.add_get(f"{prefix}/published", self._published)
        application.router.add_post(f"{prefix}/auth", self._auth)
        application.router.add_post(f"{prefix}/drop", self._drop)
        application.router.add_post(f"{prefix}/reset", self._reset)
        return application

    async def _published(self, request: web.Request) -> web.Response:
        wanted, recorder = _query(request, "channel", "event"), self._server.recorder
        if recorder.lost:
            raise web.HTTPInsufficientStorage(text=f"{recorder.lost} events did not fit; reset between tests")
        return _answer([each for each in recorder.events if wanted.items() <= each.items()])

    async def _auth(self, request: web.Request) -> web.Response:
        """Stands in for an app's endpoints for channels and for signing in, and lets anyone be anyone."""
        given, form, app = (
            _query(request, "user", "info"),
            await request.post(),
            self._server.settings.apps[0],
        )
        user, socket_id, channel = given.get("user"), form.get("socket_id"), form.get("channel_name")
        if not (user and socket_id):
            raise web.HTTPBadRequest(text="expected ?user=ID, and a form with socket_id")
        try:
            info = json.decode(given.get("info", "{}"))
        except DecodeError as error:
            raise web.HTTPBadRequest(text=f"info: {error}") from None
        data = {}
        if channel is None:
            data["user_data"], channel = json.encode({"id": user, "user_info": info}).decode(), ":user:"
        elif str(channel).startswith("presence-"):
            data["channel_data"] = json.encode({"user_id": user, "user_info": info}).decode()
        signature = sign(app.secret, ":".join([str(socket_id), str(channel), *data.values()]))
        return _answer({"auth": f"{app.key}:{signature}", **data})

    async def _drop(self, request: web.Request) -> web.Response:
        """With no goodbye, as a network does."""
        given, dropped = _query(request, "socket_id", "user"), 0
        for client in tuple(self._server.app.clients.values()):
            users = (client.user and client.user.id, *client.channels.values())
            if given.get("socket_id", client.socket_id) != client.socket_id:
                continue
            if "user" in given and given["user"] not in users:
                continue
            assert isinstance(client.link, StreamLink)
            client.link.stream.abort(reset=True)
            dropped += 1
        if not dropped:
            raise web.HTTPNotFound(text="no such socket is connected")
        return _answer({"dropped": dropped})

    async def _reset(self, request: web.Request) -> web.Response:
        await self._server.reset()
        return _answer({})


def _query(request: web.Request, *known: str) -> dict[str, str]:
    """A misspelt filter would match everything."""
    if unknown := request.query.keys() - known:
        raise web.HTTPBadRequest(text=f"unknown parameter {min(unknown)}; expected {' or '.join(known)}")
    return dict(request.query)


def _answer(content: Any) -> web.Response:
    headers = {"Access-Control-Allow-Origin": "*"}  # Pages call /auth.
    return web.Response(body=json.encode(content), content_type="application/json", headers=headers)
