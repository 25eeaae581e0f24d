"""What to paste into an SDK to reach an app."""

from typing import TYPE_CHECKING

from keepwire.cli.common import reachable

if TYPE_CHECKING:
    from keepwire.settings.server import Settings
    from keepwire.settings.tenancy import App

_SNIPPETS = """\
pusher-js:
  const pusher = new Pusher("{app.key}", {{
    wsHost: "{host}", {port_option}: {port}, forceTLS: {force_tls}, cluster: "keepwire",{path}
    enabledTransports: {transports},  // or it falls back to Pusher's cloud
  }});

Laravel's .env:
  BROADCAST_CONNECTION=pusher
  PUSHER_APP_ID={app.id}
  PUSHER_APP_KEY={app.key}
  PUSHER_APP_SECRET={app.secret}
  PUSHER_HOST={host}
  PUSHER_PORT={port}
  PUSHER_SCHEME={scheme}
  PUSHER_APP_CLUSTER=keepwire

Python:
  client = pusher.Pusher(app_id="{app.id}", key="{app.key}", secret="{app.secret}",
                         host="{host}", port={port}, ssl={tls})"""


def snippets(settings: "Settings", app: "App", address: str) -> str:
    """`address` is the TLS listener's whenever there is one."""
    from keepwire.certificates.names import named_address

    tls = bool(settings.certificates)
    host, _, port = reachable(named_address(settings, address)).rpartition(":")
    return _SNIPPETS.format(
        app=app,
        host=host,
        port=port,
        path=f' wsPath: "{settings.path_prefix}",' if settings.path_prefix else "",
        tls=tls,
        force_tls=str(tls).lower(),
        scheme="https" if tls else "http",
        port_option="wssPort" if tls else "wsPort",
        transports='["ws", "wss"]' if tls else '["ws"]',
    )
