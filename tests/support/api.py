"""An app's credentials, and its back end: signed calls to the HTTP API."""

import hashlib
import hmac
import json
import time
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import quote, urlencode

import aiohttp
from yarl import URL

from tests.support.waiting import PATIENCE


@dataclass(frozen=True)
class App:
    id: str
    key: str
    secret: str

    @classmethod
    def numbered(cls, number):
        return cls(str(number), f"key{number}", f"secret{number}x")

    def config(self, **settings):
        """An entry for the `apps` list of a configuration."""
        return {"id": self.id, "key": self.key, "secret": self.secret, **settings}

    def sign(self, text):
        return hmac.new(self.secret.encode(), text.encode(), hashlib.sha256).hexdigest()

    def auth(self, *parts):
        """The `auth` field of a subscribe or a sign-in."""
        return f"{self.key}:{self.sign(':'.join(parts))}"


@dataclass
class Response:
    status: int
    headers: Mapping[str, str]
    body: bytes

    @property
    def text(self):
        return self.body.decode()

    @property
    def cause(self):
        return self.headers.get("X-Keepwire-Cause")

    def json(self):
        assert self.status == 200, f"{self.status}: {self.text}"
        return json.loads(self.body)


async def fetch(address, target, method="GET", body=None, headers=None):
    """One request on a connection of its own. `address` is "host:port" or "unix:path"."""
    unix = address.startswith("unix:")
    connector = aiohttp.UnixConnector(address.removeprefix("unix:")) if unix else None
    url = URL(f"http://{'localhost' if unix else address}{target}", encoded=True)
    async with (
        aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(PATIENCE)) as session,
        session.request(method, url, data=body or None, headers=headers) as response,
    ):
        return Response(response.status, response.headers, await response.read())


def encode(body):
    return body if isinstance(body, bytes) else json.dumps(body).encode()


class Api:
    """A path that starts with a slash is whole; any other lies under /apps/{id}/."""

    def __init__(self, address, app, prefix=""):
        self.address, self.app, self.prefix = address, app, prefix

    def target(self, method, path, body=b"", **params):
        """The signed path and query. `params` may replace a standard parameter, or remove it with None."""
        path = path if path.startswith("/") else f"/apps/{self.app.id}/{path}"
        standard = {"auth_key": self.app.key, "auth_timestamp": int(time.time()), "auth_version": "1.0"}
        if body:
            standard["body_md5"] = hashlib.md5(body).hexdigest()
        query = {name: value for name, value in sorted((standard | params).items()) if value is not None}
        text = f"{method}\n{path}\n" + "&".join(f"{name}={value}" for name, value in query.items())
        query["auth_signature"] = self.app.sign(text)
        return f"{self.prefix}{quote(path)}?{urlencode(query, quote_via=quote)}"

    def wire(self, method, path, body=b"", headers=None, **params):
        """A signed request as bytes, for a RawSocket."""
        body = encode(body)
        fields = {"Host": "localhost", "Content-Length": len(body)} | (headers or {})
        head = f"{method} {self.target(method, path, body, **params)} HTTP/1.1\r\n"
        head += "".join(f"{name}: {value}\r\n" for name, value in fields.items() if value is not None)
        return f"{head}\r\n".encode() + body

    def publish_wire(self, channel, event="e", data="{}", headers=None):
        return self.wire("POST", "events", {"name": event, "channel": channel, "data": data}, headers)

    async def request(self, method, path, body=b"", headers=None, **params):
        body = encode(body)
        headers = {"Content-Type": "application/json"} | (headers or {})
        return await fetch(self.address, self.target(method, path, body, **params), method, body, headers)

    async def get(self, path, **params):
        """The JSON of an answer that must be 200."""
        return (await self.request("GET", path, **params)).json()

    async def post(self, path, body, headers=None):
        """The JSON of an answer that must be 200."""
        return (await self.request("POST", path, body, headers)).json()

    async def try_publish(self, channels, event="e", data="{}", headers=None, **fields):
        where = {"channel": channels} if isinstance(channels, str) else {"channels": channels}
        return await self.request("POST", "events", {"name": event, "data": data, **where, **fields}, headers)

    async def publish(self, channels, event="e", data="{}", headers=None, **fields):
        return (await self.try_publish(channels, event, data, headers, **fields)).json()
