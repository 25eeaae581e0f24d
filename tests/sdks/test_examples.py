import os
import signal
import subprocess
import sys
import tomllib
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests.sdks.backend import FILES
from tests.support.server import APP
from tests.support.services import ROOT, free_port, wait_for_port
from tests.support.waiting import PATIENCE

pytestmark = pytest.mark.slow


@contextmanager
def running(example, server, *flags, **env):
    port = free_port()
    flags += (f"--port={port}", f"--keepwire-port={server.port}", f"--pusher-js={FILES['/pusher.js']}")
    command = [sys.executable, ROOT / "examples" / example / "app.py", *flags]
    with subprocess.Popen(command, env=os.environ | env) as app:
        try:
            wait_for_port(port, app)
            yield f"http://127.0.0.1:{port}", app
        finally:
            app.kill()


@pytest.fixture
def chat_url(server):
    env = {"KEEPWIRE_APP_ID": APP.id, "KEEPWIRE_APP_KEY": APP.key, "KEEPWIRE_APP_SECRET": APP.secret}
    with running("chat", server, **env) as (url, _):
        yield url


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


def test_an_answer_is_whole_through_a_reload_a_second_tab_and_an_upgrade(page, serve):
    server = serve(tomllib.loads((ROOT / "examples/answer/keepwire.toml").read_text()), console=False)
    whole, patience = " ".join(f"{n} squared is {n * n}." for n in range(1, 16)), PATIENCE * 1000
    with running("answer", server, "--lines=15") as (url, app):
        page.goto(url)
        page.get_by_role("button", name="Ask").click()
        page.wait_for_function("document.querySelector('article')?.textContent.includes('is 4.')")
        app.send_signal(signal.SIGSTOP)  # Or a slow machine would finish the answer first.
        server.upgrade()
        assert page.get_by_role("status").inner_text() == "Writing…"
        app.send_signal(signal.SIGCONT)
        expect(page.get_by_role("article")).to_contain_text("is 16.", timeout=patience)
        page.reload()
        second = page.context.new_page()
        second.goto(page.url)
        for tab in (page, second):
            expect(tab.get_by_role("status")).to_have_text("Done.", timeout=patience)
            assert tab.get_by_role("article").inner_text().strip() == whole
