"""Several real servers on one real Redis, each behind a link that can fail, and a back end for webhooks."""

import asyncio
import json
import os
import signal
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.api import App, fetch
from tests.support.client import Client
from tests.support.proxy import Proxy
from tests.support.redis import Redis
from tests.support.server import APP, Server
from tests.support.waiting import eventually

ADDED, REMOVED, GAP = (f"pusher_internal:{name}" for name in ("member_added", "member_removed", "gap"))
HISTORY = [{"match": "*short-*", "history": 3}, {"match": "*kept-*", "history": 10_000}]
COUNTING = App.numbered(2)
# For tests that wait for leases and silences. Those that put a node under load keep the real timings.
HURRIED = 0.5
DEAD = "kw:{:nodes}:dead"


class Backend(ThreadingHTTPServer):
    """Takes webhooks, in a thread of its own so that it can outlive a test's event loop."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            events = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["events"]
            if (status := self.server.status) == 200:
                self.server.events += events
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_):
            pass

    def __init__(self):
        super().__init__(("127.0.0.1", 0), self.Handler)
        self.url, self.events, self.status = f"http://127.0.0.1:{self.server_port}/", [], 200
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def start_together(stack, configs, **options):
    servers = [Server(config, **options) for config in configs]
    for server in servers:
        stack.callback(server.close)
    with ThreadPoolExecutor() as pool:
        return list(pool.map(Server.start, servers))


async def is_ready(node):
    return (await fetch(node.address, "/ready")).status == 200


async def until_ready(*nodes, ready=True):
    async def check():
        return all([await is_ready(node) == ready for node in nodes])

    await eventually(check)


async def cut_off(cluster, index):
    cluster.links[index].stall()
    cluster.links[index].cut()
    await until_ready(cluster.nodes[index], ready=False)


async def users(node, channel, app=None):
    return sorted(user["id"] for user in (await node.api(app).get(f"channels/{channel}/users"))["users"])


async def received(node, client, channel):
    """All that is on its way to a subscriber, found by publishing a marker behind it."""
    await node.api(client.app).publish(channel, "marker")
    return await client.until("marker")


def changes(messages):
    return [("+" if m.event == ADDED else "-") + m.payload["user_id"] for m in messages]


class Cluster(ExitStack):
    """`layout` has each machine's own settings. `time_scale` multiplies the lease and the other timings."""

    def __init__(self, *layout, apps=(), env=None, console=False, time_scale=1, **settings):
        super().__init__()
        with ExitStack() as stack:
            self.redis, self.backend = stack.enter_context(Redis()), stack.enter_context(Backend())
            self.links = [stack.enter_context(Proxy(self.redis.port)) for _ in layout]
            hooked = {"channels": HISTORY, "webhooks": [{"url": self.backend.url}]}
            shared = {
                "apps": [APP.config(**hooked), COUNTING.config(subscription_count=True), *apps],
                "webhook_leave_delay": 1,
                "hang_timeout": 120,  # The keeper would otherwise end a worker that a test has frozen.
            }
            configs = [
                shared | settings | own | {"redis": f"redis://127.0.0.1:{link.port}"}
                for own, link in zip(layout, self.links, strict=True)
            ]
            env = {"_KEEPWIRE_CLUSTER_TIME_SCALE": str(time_scale)} | (env or {})
            self.nodes = start_together(stack, configs, env=env, console=console)
            self.push(stack.pop_all())
        self._frozen = {}

    def freeze(self, node):
        self._frozen[node] = node.worker_pid
        os.kill(self._frozen[node], signal.SIGSTOP)

    def thaw(self, node):
        os.kill(self._frozen.pop(node), signal.SIGCONT)

    def restart_redis(self):
        self.redis.kill()
        self.redis.start()

    async def heal(self):
        """Ends every fault, and waits until each worker has one living name and nobody is left to reap."""
        for node in tuple(self._frozen):
            self.thaw(node)
        for link in self.links:
            link.resume()
        self.redis.start() if self.redis.process.poll() is not None else self.redis.thaw()
        for node in self.nodes:
            if node.process.poll() is not None:
                await asyncio.to_thread(node.start)
        workers = sum(node.config.get("workers", 1) for node in self.nodes)
        await eventually(lambda: len(self.names()) == workers and not self.redis.client.exists(DEAD))
        await until_ready(*self.nodes)

    def names(self):
        return set(self.redis.client.zrange("kw:{:nodes}:leases", 0, -1))

    async def until_all_renamed(self, names):
        await eventually(lambda: len(now := self.names()) == len(names) and not now & names)
        await until_ready(*self.nodes)

    async def webhooks(self, channel, nodes=None):
        """The channel's webhooks, once a marker from each node has shown that none is on its way."""
        await eventually(lambda: not self.redis.client.exists(f"kw:{{{APP.id}}}:due"))
        for node in nodes or self.nodes:
            marker = f"private-{uuid.uuid4().hex}"
            async with await Client.connect(node.address, APP) as client:
                await client.subscribe(marker)
                await eventually(lambda marker=marker: self._about(marker))
        return sorted(" ".join(filter(None, (e["name"], e.get("user_id")))) for e in self._about(channel))

    def _about(self, channel):
        return [event for event in self.backend.events if event["channel"] == channel]
