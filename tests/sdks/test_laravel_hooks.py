"""The variables that keepwire prints and documents, under the `configureEcho` of Laravel's starter kits."""

import io
import json
import re
import subprocess

import pytest
from dotenv import dotenv_values

from keepwire.cli.snippets import snippets
from keepwire.settings.server import Settings
from keepwire.settings.tenancy import App
from tests.sdks.backend import python_sdk
from tests.support.server import APP
from tests.support.services import ROOT, require
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

# Vite gives a page only the variables with its prefix.
BUNDLE = """
const [contents, env] = process.argv.slice(1);
const { outputFiles } = require("esbuild").buildSync({
  stdin: { contents, resolveDir: "../tests/sdks" }, define: { "import.meta.env": env },
  bundle: true, write: false,
});
process.stdout.write(outputFiles[0].text);
"""
PAGE = """
import {{ configureEcho, echo }} from "@laravel/echo-{kit}";
{configure};
window.seen = [];
echo().channel("orders").subscribed(() => seen.push("joined")).listen(".paid", () => seen.push("paid"));
"""


def variables_in(text):
    return dotenv_values(stream=io.StringIO("\n".join(re.findall(r"^ *[A-Z_]+=.*", text, re.M))))


def from_the_banner(server):
    return snippets(Settings(), App(**APP.config()), server.address)


def from_the_manual(server):
    text = (ROOT / "docs/laravel.md").read_text().partition("## Check it")[0]
    return text.replace("KEY=...", f"KEY={APP.key}").replace("=6001", f"={server.port}")


@pytest.mark.parametrize(
    ("kit", "source", "options"),
    [
        ("react", from_the_banner, None),
        ("vue", from_the_manual, None),
        ("vue", from_the_banner, '{ broadcaster: "pusher", forceTLS: false }'),
        ("react", from_the_manual, '{ broadcaster: "pusher", forceTLS: false }'),
    ],
)
def test_a_starter_kit_connects(server, backend, page, kit, source, options):
    text = source(server)
    env = {name: value for name, value in variables_in(text).items() if name.startswith("VITE_")}
    configure = f"configureEcho({options})" if options else re.search(r"configureEcho\(.*?\)", text)[0]
    command = [require("node"), "-e", BUNDLE, PAGE.format(kit=kit, configure=configure), json.dumps(env)]
    page.goto(backend.url)
    page.add_script_tag(content=subprocess.check_output(command, cwd=ROOT / "web", text=True))
    wait_until(lambda: page.evaluate("seen") == ["joined"])
    python_sdk(server.port).trigger("orders", "paid", {})
    wait_until(lambda: page.evaluate("seen") == ["joined", "paid"])


@pytest.mark.parametrize("secret", ["a #b", 'a\\"b', "it's"])
def test_an_imported_secret_survives_pasting(secret):
    text = snippets(Settings(), App(id="1", key="k", secret=secret), "127.0.0.1:6001")
    assert variables_in(text)["PUSHER_APP_SECRET"] == secret
    assert f"secret={json.dumps(secret)}," in text
