"""What to paste into an SDK to reach an app."""

import json
import re
from typing import TYPE_CHECKING

from keepwire.cli.common import reachable

if TYPE_CHECKING:
    from keepwire.settings.server import Settings
    from keepwire.settings.tenancy import App

_SNIPPETS = """\
pusher-js:
  const pusher = new Pusher({quoted[key]}, {{
    wsHost: "{host}", wsPort: {port}, wssPort: {port},
    httpHost: "{host}", httpPort: {port}, httpsPort: {port},  // or it falls back to Pusher's cloud
    enabledTransports: ["ws", "xhr_streaming", "xhr_polling"],
    forceTLS: {force_tls}, cluster: "keepwire",{paths}
  }});

Laravel's .env:
  BROADCAST_CONNECTION=pusher
  PUSHER_APP_ID={in_env[id]}
  PUSHER_APP_KEY={in_env[key]}
  PUSHER_APP_SECRET={in_env[secret]}
  PUSHER_HOST={host}
  PUSHER_PORT={port}
  PUSHER_SCHEME={scheme}
  PUSHER_APP_CLUSTER=keepwire
{vite}
  # For React and Vue: configureEcho({{ broadcaster: "reverb" }}), since "pusher" insists on TLS.

Python:
  client = pusher.Pusher(app_id={quoted[id]}, key={quoted[key]}, secret={quoted[secret]},
                         host="{host}", port={port}, ssl={tls})"""

_ADDRESS = "APP_KEY", "HOST", "PORT", "SCHEME"
_FOR_VITE = [("PUSHER", name) for name in ("APP_CLUSTER", *_ADDRESS)] + [
    ("REVERB", name) for name in _ADDRESS
]


def snippets(settings: "Settings", app: "App", address: str) -> str:
    """`address` is the TLS listener's whenever there is one."""
    from keepwire.certificates.names import named_address

    tls, prefix = bool(settings.certificates), settings.path_prefix
    host, _, port = reachable(named_address(settings, address)).rpartition(":")
    credentials = {"id": app.id, "key": app.key, "secret": app.secret}
    return _SNIPPETS.format(
        quoted={name: json.dumps(value, ensure_ascii=False) for name, value in credentials.items()},
        in_env={name: _for_dotenv(value) for name, value in credentials.items()},
        vite="\n".join(f'  VITE_{driver}_{name}="${{PUSHER_{name}}}"' for driver, name in _FOR_VITE),
        host=host,
        port=port,
        paths=prefix and f' wsPath: "{prefix}", httpPath: "{prefix}/pusher",',
        tls=tls,
        force_tls=str(tls).lower(),
        scheme="https" if tls else "http",
    )


def _for_dotenv(value: str) -> str:
    """An imported secret may hold a space, a # or a $."""
    if re.fullmatch(r"[\w.:/+=@-]+", value):
        return value
    return f"'{value}'" if "'" not in value else '"{}"'.format(re.sub(r'([\\"$])', r"\\\1", value))
