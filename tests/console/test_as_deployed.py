"""PostgreSQL, two workers on Redis, nginx with TLS under a path, Firefox, and webhooks over HTTPS."""

import re
import ssl
import subprocess
from contextlib import AsyncExitStack, contextmanager

import pytest
from aiohttp import web

from tests.console.support import PASSWORD, client_of, ok
from tests.support.nginx import MAIN
from tests.support.postgres import database_url, postgres  # noqa: F401
from tests.support.redis import Redis
from tests.support.server import ADMIN_TOKEN, APP
from tests.support.services import ROOT, free_port, require, wait_for_port
from tests.support.tls import CA_FILE, certificate
from tests.support.waiting import eventually
from tests.tls.clients.browsers import start_firefox
from tests.webhooks.receiver import listen  # noqa: F401

# ruff: noqa: F811

pytestmark = pytest.mark.slow


class Window:
    """Real clicks and keys, on elements that are found by their text."""

    def __init__(self, browser):
        self._browser = browser

    async def open(self, url):
        await self._browser.call("WebDriver:Navigate", url=url)

    async def press(self, text):
        await self._on(f'(//button | //a)[normalize-space() = "{text}"]', "ElementClick")

    async def type(self, label, text):
        await self._on(f'//*[@id = //label[. = "{label}"]/@for]', "ElementSendKeys", text=text)

    async def shows(self, pattern):
        async def search():
            text = await self._text()
            assert re.search(pattern, text), text
            return True

        await eventually(search)

    async def cookies(self):
        return await self._browser.call("WebDriver:GetCookies")

    async def _text(self):
        return await self._browser.evaluate("() => document.body.innerText", None)

    async def _on(self, xpath, command, **parameters):
        async def attempt():
            found = await self._browser.call("WebDriver:FindElements", using="xpath", value=xpath)
            assert found, f"nothing is at {xpath} in:\n{await self._text()}"
            return await self._browser.call(
                f"WebDriver:{command}", id=next(iter(found[-1].values())), **parameters
            )

        await eventually(attempt)


@contextmanager
def nginx_with_tls(folder, port, console_address):
    location = re.search(r"```nginx\n(.*?)```", (ROOT / "docs/console.md").read_text(), re.S)[1]
    tls = f"listen 127.0.0.1:{port} ssl; ssl_certificate server.crt; ssl_certificate_key server.key;"
    (folder / "site.conf").write_text(
        f"server {{ {tls} {location.replace('127.0.0.1:6002', console_address)} }}"
    )
    (folder / "nginx.conf").write_text(MAIN)
    with subprocess.Popen([require("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as proxy:
        try:
            wait_for_port(port, proxy)
            yield
        finally:
            proxy.kill()


async def test_a_tenant_is_invited_mends_its_webhook_and_runs_into_its_plan(
    serve, connect, listen, database_url, tmp_path
):
    certificate(tmp_path)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(tmp_path / "server.crt", tmp_path / "server.key")
    backend, port, told = await listen(ssl_context=context), free_port(), []

    async def bill(request):
        told.append((await request.json())["name"])
        return web.Response()

    async with AsyncExitStack() as stack:
        await (billing := web.ServerRunner(web.Server(bill), shutdown_timeout=0.01)).setup()
        stack.push_async_callback(billing.cleanup)
        await web.TCPSite(billing, "127.0.0.1", 0, ssl_context=context).start()
        settings = {
            "apps": None,
            "workers": 2,
            "redis": stack.enter_context(Redis()).url,
            "database": database_url,
            "trusted_proxies": ["127.0.0.1"],
            "webhook_networks": ["127.0.0.1"],
            "console_url": f"https://127.0.0.1:{port}/console",
            "operator_webhook": f"https://127.0.0.1:{billing.addresses[0][1]}/",
            "operator_webhook_secret": "secret",
        }
        server = serve(settings, env={"SSL_CERT_FILE": str(CA_FILE)})
        stack.enter_context(nginx_with_tls(tmp_path, port, server.console_address))
        operator = stack.enter_context(client_of(server.console_address, ADMIN_TOKEN))
        ok(operator.post("plans", json={"name": "small", "max_connections": 6}))
        ok(operator.post("accounts", json={"name": "acme", "plan": "small"}))
        webhook = {"url": f"{backend.url}-wrong", "events": ["channel_occupied"]}
        app = APP.config(
            name="Shop", account="acme", webhooks=[webhook], channels=[{"match": "*", "history": 5}]
        )
        ok(operator.post("apps", json=app))

        async def answer(request):
            return web.Response(status=200 if request.path.endswith("-right") else 404)

        backend.answer = answer
        window = Window(await start_firefox(stack, tmp_path / "firefox"))
        await window.open(ok(operator.post("accounts/acme/invitation"))["url"])
        await window.type("New password", PASSWORD)
        await window.type("The same again", PASSWORD)
        await window.press("Set the password and sign in")
        await window.press("Shop")
        assert {(each["secure"], each["httpOnly"]) for each in await window.cookies()} == {(True, True)}

        await eventually(
            lambda: all("error" not in server.ask_worker("slowest", n, app=APP.id) for n in (0, 1))
        )
        for _ in range(6):
            await (await connect(server, APP)).subscribe("presence-room", "ann")
        await server.api(APP).publish("presence-room", "said", "through Redis")
        await window.press("Channels")
        await window.press("Show 1")
        await window.press("ann")
        await window.shows(r"(?s)(\d+\.\d+\s+Member.*){6}")
        await window.press("Channels")
        await window.shows("presence-room")
        await window.press("History")
        await window.shows("through Redis")

        await window.press("Webhooks")
        await window.shows("404")
        await window.type("URL", "-right")
        await window.press("Save")
        await window.press("Retry all that were given up")
        assert await backend.wait_for(1) == [{"name": "channel_occupied", "channel": "presence-room"}]

        await window.shows("All of the plan's 6 connections are used")
        await eventually(lambda: told == ["connections.full"])
        await window.press("Sign out")
        await window.shows("Sign in")
        assert await window.cookies() == []
