import os
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.sdks.backend import FILES
from tests.support.server import APP
from tests.support.services import ROOT, free_port, wait_for_port
from tests.support.waiting import PATIENCE

pytestmark = pytest.mark.slow


@pytest.fixture
def chat_url(server):
    port = free_port()
    flags = [f"--port={port}", f"--keepwire-port={server.port}", f"--pusher-js={FILES['/pusher.js']}"]
    env = {"KEEPWIRE_APP_ID": APP.id, "KEEPWIRE_APP_KEY": APP.key, "KEEPWIRE_APP_SECRET": APP.secret}
    with subprocess.Popen(
        [sys.executable, ROOT / "examples/chat/app.py", *flags], env=os.environ | env
    ) as app:
        try:
            wait_for_port(port, app)
            yield f"http://127.0.0.1:{port}"
        finally:
            app.kill()


def shows(page, label, texts):
    expect(page.get_by_label(label).get_by_role("listitem")).to_have_text(texts, timeout=PATIENCE * 1000)


def test_two_people_see_each_other_and_chat(page, chat_url):
    ann, bob = page, page.context.new_page()
    for person, name, present in ((ann, "Ann", ["Ann"]), (bob, "<i>Bob", ["Ann", "<i>Bob"])):
        person.goto(chat_url)
        person.get_by_label("Your name").fill(name)
        person.get_by_role("button", name="Join").click()
        shows(ann, "Who is here", present)

    bob.get_by_label("Message", exact=True).fill("<b>hello</b> ☕")
    bob.get_by_role("button", name="Send").click()
    for person in (ann, bob):
        shows(person, "Messages", ["<i>Bob: <b>hello</b> ☕"])

    bob.close()
    shows(ann, "Who is here", ["Ann"])
