"""Pebble, Let's Encrypt's authority for tests, with a DNS server that says 127.0.0.1. All on loopback."""

import json
import os
import ssl
import subprocess
import urllib.request
from contextlib import ExitStack

from tests.support import tls
from tests.support.services import free_port, require, wait_for_port
from tests.support.waiting import PATIENCE

DOMAIN = "ws.keepwire.test"


class Pebble(ExitStack):
    def __init__(self, folder, lifetime=90 * 86400):
        super().__init__()
        self._folder, self._lifetime = folder, lifetime
        self.port, self.http_port, self._admin, self._dns, self._dns_admin = (free_port() for _ in range(5))
        self._log = folder / f"pebble-{self.port}.log"

    def start(self):
        files = tls.certificate(self._folder, stem="pebble")
        config = {
            "listenAddress": f"127.0.0.1:{self.port}",
            "managementListenAddress": f"127.0.0.1:{self._admin}",
            "certificate": files["tls_cert"][0],
            "privateKey": files["tls_key"][0],
            "httpPort": self.http_port,
            "tlsPort": free_port(),
            "certificateValidityPeriod": self._lifetime,
        }
        (path := self._folder / "pebble.json").write_text(json.dumps({"pebble": config}))
        dns, unused = f"127.0.0.1:{self._dns}", ["-http01=", "-https01=", "-tlsalpn01=", "-defaultIPv6="]
        admin = f"-management=127.0.0.1:{self._dns_admin}"
        self._run([self._dns, self._dns_admin], "pebble-challtestsrv", f"-dns01={dns}", admin, *unused)
        self._run([self.port, self._admin], "pebble", "-config", path, "-dnsserver", dns)
        return self

    def _run(self, ports, program, *args):
        env = {"PATH": os.defpath, "PEBBLE_VA_NOSLEEP": "1", "PEBBLE_WFE_NONCEREJECT": "0"}
        with self._log.open("ab") as log:
            process = subprocess.Popen([require(program), *args], env=env, stdout=log, stderr=log)
        self.callback(process.wait)
        self.callback(process.kill)
        for port in ports:
            wait_for_port(port, process)

    def settings(self, **changes):
        return {
            "acme_directory": f"https://127.0.0.1:{self.port}/dir",
            "acme_ca": str(tls.CA_FILE),
            "acme_port": self.http_port,
            "tls_host": "127.0.0.1",
            "tls_port": 0,
        } | changes

    @property
    def orders(self):
        return self._log.read_text().count("Added order")

    def client_context(self):
        return ssl.create_default_context(cadata=_fetch(f"https://127.0.0.1:{self._admin}/roots/0"))

    def break_dns(self, name, broken=True):
        body = json.dumps({"host": f"{name}."}).encode()
        _fetch(f"http://127.0.0.1:{self._dns_admin}/{'set' if broken else 'clear'}-servfail", body)


def _fetch(url, body=None):
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls.client_context())
    with urllib.request.build_opener(*handlers).open(url, body, PATIENCE) as response:
        return response.read().decode()
