"""Browsers, which hold the WebSocket themselves. Neither can look up a name, so they reach only loopback."""

import asyncio
import json
import os
import platform
import signal
import subprocess
from collections import deque
from contextlib import suppress

from playwright.async_api import async_playwright

from tests.support.browser import LOOPBACK_ONLY
from tests.support.client import Closed, _Pusher
from tests.support.server import APP
from tests.support.services import require
from tests.support.tls import CA_FILE
from tests.support.waiting import PATIENCE, eventually
from tests.tls.clients.programs import start
from tests.tls.clients.suites import CHACHA, SUITES, TLS_12

CAN_HIDE_AES = platform.machine() == "x86_64"
_OPEN = """url => {
  const socket = (window[url] = new WebSocket(url));
  socket.inbox = [];
  socket.onmessage = socket.onclose = event => {
    socket.inbox.push(event.data ?? event.code);
    socket.wake?.();
  };
}"""
_SEND = "([url, text]) => window[url].send(text)"
_RECEIVE = """async url => {
  if (!window[url].inbox.length) await new Promise(wake => (window[url].wake = wake));
  return window[url].inbox.splice(0);
}"""
_QUIET_FIREFOX = {
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "app.normandy.enabled": False,
    "browser.newtabpage.enabled": False,
    "browser.region.network.url": "",
    "browser.safebrowsing.malware.enabled": False,
    "browser.safebrowsing.phishing.enabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "dom.push.connection.enabled": False,
    "extensions.update.enabled": False,
    "media.gmp-manager.updateEnabled": False,
    "security.OCSP.enabled": 0,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
}


class _InPage(_Pusher):
    def __init__(self, evaluate, tap):
        self._evaluate, self._inbox = evaluate, deque()
        self._url = f"wss://127.0.0.1:{tap.port}/app/{APP.key}?protocol=7"

    async def open(self):
        await self._evaluate(_OPEN, self._url)
        return await self.established()

    async def send_text(self, text):
        await self._evaluate(_SEND, [self._url, text])

    async def receive_text(self):
        if not self._inbox:
            self._inbox += await asyncio.wait_for(self._evaluate(_RECEIVE, self._url), PATIENCE)
        if isinstance(received := self._inbox.popleft(), int):
            raise Closed(received)
        return received


async def chromium(stack, taps, folder):
    """Its suites are fixed when it starts, so each needs a browser."""
    _trust_the_authority(folder / ".pki/nssdb")
    playwright, clients = await stack.enter_async_context(async_playwright()), []
    for tap in taps:
        args, env = [*LOOPBACK_ONLY], os.environ | {"HOME": str(folder)}
        if tap.suite.signature:
            others = ",".join(f"{each.number:#06x}" for each in TLS_12 if each != tap.suite)
            args += ["--ssl-version-max=tls1.2", f"--cipher-suite-blacklist={others}"]
        elif tap.suite == CHACHA:
            env["OPENSSL_ia32cap"] = "~0x200000000000000"  # Without AES-NI it puts ChaCha20 first.
        browser = await playwright.chromium.launch(executable_path=require("chromium"), args=args, env=env)
        stack.push_async_callback(browser.close)
        clients.append(await _InPage((await browser.new_page()).evaluate, tap).open())
    return clients


async def start_firefox(stack, folder):
    """It trusts the tests' authority."""
    _trust_the_authority(folder)
    preferences = _QUIET_FIREFOX | {"marionette.port": 0}
    lines = [f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in preferences.items()]
    (folder / "user.js").write_text("".join(lines))
    command = [require("firefox-esr"), "--headless", "--marionette", "--no-remote", "--profile", folder]
    env = {"HOME": folder, "MOZ_REMOTE_ALLOW_SYSTEM_ACCESS": "1", "MOZ_REMOTE_SETTINGS_DEVTOOLS": "1"}
    process = start(stack, [*command, "about:blank"], env, start_new_session=True)
    stack.callback(_kill_group, process.pid)
    port_file = folder / "MarionetteActivePort"
    port = await eventually(lambda: port_file.exists() and port_file.read_text().strip(), 3 * PATIENCE)
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    stack.callback(writer.close)
    browser = _Marionette(reader, writer)
    await browser.begin()
    return browser


async def firefox(stack, taps, folder):
    """One browser, whose preferences change between connections."""
    browser, clients = await start_firefox(stack, folder), []
    for tap in taps:
        await browser.call("Marionette:SetContext", value="chrome")
        await browser.evaluate(
            "all => all.forEach(each => Services.prefs.setBoolPref(...each))",
            [(_preference(each), each == tap.suite) for each in SUITES],
        )
        newest = 3 if tap.suite.signature else 4
        await browser.evaluate("max => Services.prefs.setIntPref('security.tls.version.max', max)", newest)
        await browser.call("Marionette:SetContext", value="content")
        clients.append(await _InPage(browser.evaluate, tap).open())
    return clients


class _Marionette:
    """Firefox's remote control. Playwright drives only its own build of Firefox."""

    def __init__(self, reader, writer):
        self._reader, self._writer = reader, writer

    async def begin(self):
        await self._read()
        await self.call("WebDriver:NewSession")

    async def evaluate(self, function, argument):
        script = f"return ({function})(arguments[0])"
        return (await self.call("WebDriver:ExecuteScript", script=script, args=[argument]))["value"]

    async def call(self, command, **parameters):
        request = json.dumps([0, 1, command, parameters]).encode()
        self._writer.write(b"%d:%b" % (len(request), request))
        _, _, error, result = await self._read()
        assert not error, error
        return result

    async def _read(self):
        async with asyncio.timeout(3 * PATIENCE):
            length = await self._reader.readuntil(b":")
            return json.loads(await self._reader.readexactly(int(length[:-1])))


def _preference(suite):
    name = suite.name.lower().removeprefix("tls_").replace("_with", "")
    return f"security.{'ssl3' if suite.signature else 'tls13'}.{name}"


def _trust_the_authority(database):
    database.mkdir(parents=True, exist_ok=True)
    for arguments in (["-N", "--empty-password"], ["-A", "-n", "tests", "-t", "C,,", "-i", CA_FILE]):
        subprocess.run([require("certutil"), "-d", f"sql:{database}", *arguments], check=True)


def _kill_group(leader):
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)
