"""`keepwire publish` and `keepwire listen`: the two ends of an event, for trying a server out."""

import json
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from keepwire.cli.common import (
    CaFileOption,
    ConfigOption,
    DataDirOption,
    ask_keeper,
    fail,
    load_settings,
    reachable,
)

if TYPE_CHECKING:
    from collections.abc import Coroutine

    from aiohttp import ClientSession

    from keepwire.settings.server import Settings
    from keepwire.settings.tenancy import App

AppOption = Annotated[str | None, typer.Option("--app", help="The app's id or name, if there are several.")]
UrlOption = Annotated[
    str | None, typer.Option(help="Such as https://ws.example.com. Default: the server on the data folder.")
]


class _Target(NamedTuple):
    app: "App"
    url: str
    unix_socket: str | None = None
    ca_file: Path | None = None
    certificate_name: str | None = None  # What to ask for and check, if not the URL's host.

    def session(self) -> "ClientSession":
        from aiohttp import ClientSession, ClientTimeout, TCPConnector, UnixConnector

        from keepwire.system.trust import client_context

        trust = client_context(self.ca_file) if self.ca_file else True
        connector = UnixConnector(self.unix_socket) if self.unix_socket else TCPConnector(ssl=trust)
        return ClientSession(connector=connector, timeout=ClientTimeout(total=10))


def publish(
    channel: str,
    event: str,
    data: Annotated[str, typer.Argument(help="Any text; - reads standard input.")] = "{}",
    app: AppOption = None,
    url: UrlOption = None,
    ca_file: CaFileOption = None,
    config: ConfigOption = None,
    data_dir: DataDirOption = None,
) -> None:
    """Publish one event."""
    target = _find_target(config, data_dir, app, url, ca_file)
    body = {"name": event, "channel": channel, "data": sys.stdin.read() if data == "-" else data}
    _run(target, _publish(target, json.dumps(body).encode()))
    print(f"Published {event} to {channel}.")


def listen(
    channels: list[str],
    count: Annotated[int | None, typer.Option(min=1, help="Exit after this many events.")] = None,
    app: AppOption = None,
    url: UrlOption = None,
    ca_file: CaFileOption = None,
    config: ConfigOption = None,
    data_dir: DataDirOption = None,
) -> None:
    """Print the events of some channels as they arrive, one JSON line each."""
    target = _find_target(config, data_dir, app, url, ca_file)
    _run(target, _listen(target, channels, count or sys.maxsize))


def _find_target(
    config: Path | None, data_dir: Path | None, wanted: str | None, url: str | None, ca_file: Path | None
) -> _Target:
    settings, unix_socket, name = load_settings(config, data_dir=data_dir), None, None
    if url is None:
        addresses = ask_keeper(settings.data_dir, "status")["addresses"]
        if addresses.get("tls") and (ca_file or not addresses["public"]):
            url, name = f"https://{reachable(addresses['tls'][0])}", _served_name(settings.data_dir)
        elif (address := addresses["public"][0]).startswith("unix:"):
            url, unix_socket = "http://localhost", address.removeprefix("unix:")
        else:
            url = f"http://{reachable(address)}"
        url += settings.path_prefix
    if ca_file and not url.lower().startswith(("https:", "wss:")):
        fail(f"--ca-file is for TLS, and {url} has none", 2)
    return _Target(find_app(settings, wanted), url.rstrip("/"), unix_socket, ca_file, name)


def find_app(settings: "Settings", wanted: str | None) -> "App":
    from keepwire.tenants.directory import Directory
    from keepwire.tenants.roster import Roster

    directory = Directory(settings)
    Roster(settings, directory).refresh()
    apps = [
        policy.settings
        for policy in directory
        if wanted is None or wanted in (policy.settings.id, policy.settings.name)
    ]
    if len(apps) != 1:
        known = ", ".join(list(directory.by_id)[:20]) or "there are none"
        fail(
            f"choose an app with --app ({known})"
            if apps or not wanted
            else f"there is no app {wanted} ({known})"
        )
    return apps[0]


def _served_name(data_dir: Path) -> str | None:
    """A name on the local server's certificate, which seldom has the address that we reach it by."""
    from keepwire.system.control import ask

    try:
        stats = ask(data_dir / "run" / "worker-0.sock", {"command": "stats", "apps": []}, 10)
    except OSError as error:
        fail(f"cannot ask the server on {data_dir}: {error.strerror or error}")
    names = (name for each in stats.get("certificates", ()) for name in each["names"])
    return next((name.replace("*", "any") for name in names), None)


def _run(target: _Target, work: "Coroutine[None, None, str | None]") -> None:
    import asyncio

    from aiohttp import ClientConnectorCertificateError, ClientError

    try:
        problem = asyncio.run(work)
    except ClientConnectorCertificateError as error:
        cause = getattr(error.certificate_error, "verify_message", error)
        problem = (
            f"the certificate of {target.url} is not trusted: {cause}\n--ca-file names a private authority"
        )
    except (ClientError, TimeoutError) as error:
        problem = f"cannot reach {target.url}: {error or 'it did not answer'}"
    except KeyboardInterrupt:
        return
    if problem:
        fail(problem)


async def _publish(target: _Target, body: bytes) -> str | None:
    from urllib.parse import quote

    from keepwire.protocol.signing import signed_query

    app = target.app
    query = signed_query("POST", f"/apps/{app.id}/events", body, app.key, app.secret, time.time())
    url = f"{target.url}/apps/{quote(app.id, safe='')}/events?{query}"
    async with (
        target.session() as session,
        session.post(url, data=body, server_hostname=target.certificate_name) as answer,
    ):
        return None if answer.status == 200 else f"refused with {answer.status}: {await answer.text()}"


async def _listen(target: _Target, channels: list[str], count: int) -> str | None:
    url = f"{target.url}/app/{target.app.key}?protocol=7&client=keepwire"
    async with (
        target.session() as session,
        session.ws_connect(url, server_hostname=target.certificate_name) as socket,
    ):
        async for received in socket:
            message = json.loads(received.data)
            if message["event"] == "pusher:connection_established":
                socket_id = json.loads(message["data"])["socket_id"]
                for channel in channels:
                    data = _subscription(target.app, socket_id, channel)
                    await socket.send_json({"event": "pusher:subscribe", "data": data})
            elif message["event"] == "pusher_internal:subscription_succeeded":
                print(f"Listening on {message['channel']}.", file=sys.stderr)
            elif message["event"] == "pusher:error":
                return str(message["data"]["message"])
            else:
                print(json.dumps(message), flush=True)
                if not message["event"].startswith("pusher") and (count := count - 1) == 0:
                    return None
        return f"the server closed the connection ({socket.close_code})"


def _subscription(app: "App", socket_id: str, channel: str) -> dict[str, Any]:
    from keepwire.protocol.names import kind_of
    from keepwire.protocol.signing import sign

    data, kind = {"channel": channel}, kind_of(channel)
    if kind.presence:
        data["channel_data"] = json.dumps({"user_id": f"keepwire-listen-{socket_id}"})
    if kind.signed:
        data["auth"] = f"{app.key}:{sign(app.secret, ':'.join((socket_id, *data.values())))}"
    return data
