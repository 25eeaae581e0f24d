"""A data folder as a release wrote it, kept as SQL.

`python -m tests.promises.stored` records one, for a release that changes a format. Never record one again.
"""

import asyncio
import sqlite3
from contextlib import closing
from pathlib import Path

from keepwire import __version__
from tests.support.api import App
from tests.support.client import Client
from tests.support.server import APP, Server
from tests.webhooks.receiver import Receiver

FOLDER = Path(__file__).with_name("stored")
STORED_APP = App.numbered(2)
PASSWORD = "the password of acme"
TEXTS = ["plain", 'café "☕"\n𝄞']


def config(receiver):
    webhook = {"url": receiver.url, "events": ["member_added", "member_removed"]}
    return {"apps": [APP.config(webhooks=[webhook])]}


def unpack(release, data_dir):
    data_dir.mkdir(mode=0o700)
    for dump in release.glob("*.sql"):
        with closing(sqlite3.connect(data_dir / f"{dump.stem}.db")) as db:
            db.executescript(dump.read_text())


async def use(server, receiver):
    settings = [f"{name}={value}" for name, value in STORED_APP.config().items()]
    settings.append('channels=[{"match": "chat", "history": 10, "history_age": "36500d"}]')
    server.cli("plans", "create", "small", "max_connections=500", "publish_rate=100/min")
    server.cli("accounts", "create", "acme", "plan=small", "expires=2999-01-31")
    server.cli("accounts", "password", "acme", input=PASSWORD)
    server.cli("apps", "create", "Chat", "--account", "acme", *settings)
    server.upgrade()  # So that the worker surely knows the app.
    for text in TEXTS:
        await server.api(STORED_APP).publish("chat", data=text)
    member = await Client.connect(server.address, APP)
    await member.subscribe("presence-room", "ann")
    await receiver.wait_for(1)
    await asyncio.to_thread(server.stop)
    member.abort()


async def record():
    release, receiver = FOLDER / __version__, await Receiver().start()
    release.mkdir(parents=True)
    with Server(config(receiver) | {"webhook_leave_delay": 60}) as server:
        await use(server, receiver)
        for file in server.data_dir.glob("*.db"):
            with closing(sqlite3.connect(file)) as db:
                (version,) = db.execute("PRAGMA user_version").fetchone()
                lines = [*db.iterdump(), f"PRAGMA user_version = {version};\n"]
            (release / f"{file.stem}.sql").write_text("\n".join(lines))
    await receiver.close()


if __name__ == "__main__":
    asyncio.run(record())
