"""What a delivery and an idle connection cost on each transport, against a plain WebSocket."""

import json
import random
import select
import socket
import time
from collections import defaultdict
from contextlib import ExitStack

import psutil

from benchmarks.rig import PinnedServer, Scorecard, alternating, begin, median_ratio, show, show_rounds
from tests.support.client import frame, handshake
from tests.support.server import APP
from tests.support.waiting import wait_until

LINKS = ["websocket", "compressed", "sse", "sse, two channels", "xhr_streaming"]
WORDS = ["order", "paid", "shipped", "price", "amount", "customer", "status", "total", "currency", "item"]


def open_client(server, link, channel, number):
    sock = socket.create_connection((server.host, server.port))
    subscribe = json.dumps({"event": "pusher:subscribe", "data": {"channel": channel}})
    if link.startswith("sse"):
        more = "" if link == "sse" else "&channel=other"
        sock.sendall(f"GET /app/{APP.key}/sse?channel={channel}{more} HTTP/1.1\r\n\r\n".encode())
    elif link == "xhr_streaming":
        base, body = f"POST /pusher/app/{APP.key}/1/{channel}{number:08}", json.dumps([subscribe])
        sock.sendall(f"{base}/xhr_streaming HTTP/1.1\r\n\r\n".encode())
        sock.recv(1)
        with socket.create_connection((server.host, server.port)) as sender:
            sender.sendall(f"{base}/xhr_send HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
            sender.recv(1000)
    else:
        offer = {"Sec-WebSocket-Extensions": "permessage-deflate"} if link == "compressed" else {}
        sock.sendall(handshake(APP, offer) + frame(subscribe))
    heard = b""
    while heard.count(b"succeeded") < 1 + link.endswith("channels"):
        heard += sock.recv(4096)
    return sock


def count_events(link, data):
    if link != "compressed":
        return data.count(b"the-event")
    count = at = 0
    while at < len(data):
        count += data[at] == 0xC1
        at += 2 + data[at + 1] if data[at + 1] < 126 else 4 + int.from_bytes(data[at + 2 : at + 4])
    return count


def delivery_cost(server, link, options, channel):
    """Microseconds of the worker's CPU."""
    worker, events = psutil.Process(server.worker_pid), options.seconds * options.rate
    with ExitStack() as stack, select.epoll() as poller:
        clients = [
            stack.enter_context(open_client(server, link, channel, n)) for n in range(options.subscribers)
        ]
        back_end = stack.enter_context(socket.create_connection((server.host, server.port)))
        by_fd, heard = {each.fileno(): each for each in clients}, defaultdict(bytearray)
        for fd in by_fd:
            poller.register(fd, select.EPOLLIN)
        began, before = time.monotonic(), sum(worker.cpu_times()[:2])
        for number in range(events):
            text = " ".join(f"{random.choice(WORDS)} {random.randrange(1000)}" for _ in range(60))[:500]
            back_end.sendall(server.api().publish_wire(channel, "the-event", text))
            assert back_end.recv(1000).startswith(b"HTTP/1.1 200")
            time.sleep(max(0, began + (number + 1) / options.rate - time.monotonic()))
            if number % 10 == 0 or number == events - 1:
                while ready := poller.poll(0.2 if number == events - 1 else 0, 100_000):
                    for fd, _ in ready:
                        heard[fd] += by_fd[fd].recv(65536)
        used = sum(worker.cpu_times()[:2]) - before
    assert {count_events(link, heard[fd]) for fd in by_fd} == {events}, link
    wait_until(lambda: server.worker_stats()["sockets"] == 0)
    return used * 1e6 / events / len(clients)


def idle_size(link, count):
    """Kilobytes of the worker's memory."""
    with PinnedServer(apps=[APP.config(compression=True)]) as server, ExitStack() as stack:
        worker, sizes = psutil.Process(server.worker_pid), []
        for first, last in ((0, 500), (500, 500 + count)):  # The first fill what Python has spare.
            for number in range(first, last):
                stack.enter_context(open_client(server, link, f"idle{number % 5}", number))
            sizes.append(worker.memory_info().rss)
        return (sizes[1] - sizes[0]) / count / 1024


if __name__ == "__main__":
    options, card = begin(__doc__, subscribers=1000, rate=50, seconds=4, rounds=5, idle=5000), Scorecard()
    costs = defaultdict(list)
    with PinnedServer(apps=[APP.config(compression=True)], overload_lag=60) as server:
        for turn, link in enumerate(alternating(LINKS, options.rounds)):
            costs[link].append(delivery_cost(server, link, options, f"news{turn}"))
    for link in LINKS:
        show_rounds(f"{link}: CPU a delivery, us", costs[link])
        ratio, label = median_ratio(costs[link], costs["websocket"]), f"{link}: against a WebSocket"
        card.at_most(label, ratio, 1.2) if link in ("compressed", "sse") else show(label, ratio)
    for link in LINKS if options.idle else ():
        size, label = idle_size(link, options.idle), f"{link}: an idle connection, KB"
        card.at_most(label, size, 1.5) if link.startswith("sse") else show(label, size)
    card.exit()
