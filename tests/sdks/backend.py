"""The application beside the server: it serves the test page, authorizes anyone, and collects webhooks."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl

import pusher

from tests.support.server import APP

HERE = Path(__file__).parent
MASTER_KEY = base64.b64encode(bytes(range(32))).decode()
HISTORY = [
    {"match": "*kept*", "history": 1000},
    {"match": "*brief*", "history": 5},
    {"match": "*rewound*", "history": 100, "rewind": 2},
]
FILES = {
    "/": HERE / "page.html",
    "/pusher.js": HERE / "node_modules/pusher-js/dist/web/pusher-with-encryption.js",
    "/echo.js": HERE / "node_modules/laravel-echo/dist/echo.js",
}


def python_sdk(port):
    options = {"host": "127.0.0.1", "port": port, "ssl": False, "timeout": 60}
    return pusher.Pusher(APP.id, APP.key, APP.secret, encryption_master_key_base64=MASTER_KEY, **options)


class Backend(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.webhooks = []
        self.names = {}  # By user id, for those who have changed theirs.
        self.signer = python_sdk(self.server_port)  # Signing makes no request.

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if file := FILES.get(self.path):
            self.answer(file.read_bytes(), "text/html" if file.suffix == ".html" else "text/javascript")
        else:
            self.send_error(404)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        if self.path == "/webhook":
            self.server.webhooks.append({"headers": dict(self.headers), "body": body})
            return self.answer(b"{}")
        reply = self.sign(self.headers["X-User"], **dict(parse_qsl(body)))
        return self.answer(json.dumps(reply, default=bytes.decode).encode())

    def sign(self, user, socket_id, channel_name=None):
        signer = self.server.signer
        if channel_name is None:
            watchlist = self.headers.get("X-Watchlist", "").split()
            return signer.authenticate_user(socket_id, {"id": user, "watchlist": watchlist})
        member = {"user_id": user, "user_info": {"name": self.server.names.get(user, user.title())}}
        if "forged" in channel_name:
            socket_id = "1.1"
        return signer.authenticate(channel_name, socket_id, member if "presence-" in channel_name else None)

    def answer(self, body, content_type="application/json"):
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
