"""A real Caddy, running the site that deploy/ ships. It is given a certificate, and contacts no one."""

import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.nginx import adapted
from tests.support.services import free_port, require, wait_for_port
from tests.support.tls import certificate

OPTIONS = """{
    admin off
    auto_https off
    ocsp_stapling off
    log {
        level error
    }
    servers {
        protocols h1 h2
    }
}
"""


@contextmanager
def caddy(server_port, *, changes=None):
    """Yields the port on which Caddy forwards to `server_port`. `changes` are further replacements."""
    program, port = require("caddy"), free_port()
    with tempfile.TemporaryDirectory(prefix="caddy-") as folder:
        certificate(folder)
        replacements = {
            "ws.example.com {": f"https://:{port} {{\n bind 127.0.0.1\n tls server.crt server.key",
            "127.0.0.1:6001": f"127.0.0.1:{server_port}",
        }
        Path(folder, "Caddyfile").write_text(OPTIONS + adapted("Caddyfile", replacements | (changes or {})))
        with subprocess.Popen([program, "run"], cwd=folder, env={"HOME": folder}) as process:
            try:
                wait_for_port(port, process)
                yield port
            finally:
                process.kill()
