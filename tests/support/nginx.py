"""A real nginx, running the site that deploy/ ships with only its addresses and paths changed."""

import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.services import ROOT, free_port, require, wait_for_port
from tests.support.tls import certificate

MAIN = """
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    include site.conf;
}
"""


def adapted(path, replacements):
    """The text of a file in deploy/. Everything to replace must be in it."""
    text = (ROOT / "deploy" / path).read_text()
    for old, new in replacements.items():
        assert old in text, f"{path} no longer has {old!r}"
        text = text.replace(old, str(new))
    return text


@contextmanager
def nginx(server_port, *, tls=True, prefix="", changes=None):
    """Yields the port on which nginx forwards to `server_port`. `changes` are further replacements."""
    program, port = require("nginx"), free_port()
    with tempfile.TemporaryDirectory(prefix="nginx-") as folder:
        certificate(folder)
        replacements = {
            "listen 443 ssl": f"listen 127.0.0.1:{port}{' ssl' if tls else ''}",
            "listen [::]:443": "#",
            "/etc/letsencrypt/live/ws.example.com/fullchain.pem": f"{folder}/server.crt",
            "/etc/letsencrypt/live/ws.example.com/privkey.pem": f"{folder}/server.key",
            "127.0.0.1:6001": f"127.0.0.1:{server_port}",
            "location / {": f"location {prefix}/ {{",
        }
        Path(folder, "site.conf").write_text(adapted("nginx.conf", replacements | (changes or {})))
        Path(folder, "nginx.conf").write_text(MAIN)
        with subprocess.Popen([program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
            try:
                wait_for_port(port, process)
                yield port
            finally:
                process.kill()
