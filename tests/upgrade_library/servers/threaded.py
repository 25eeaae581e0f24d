"""A thread-per-client server on the blocking Upgrader. It answers each line with facts about itself."""

import json
import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path

from keepwire.upgrade import Hooks, Snapshot, UpgradeError, Upgrader

folder = Path(sys.argv[1])
settings = json.loads((folder / "settings.json").read_text())
facts = {"pid": os.getpid(), "count": 0, "configured": [], "extra": os.environ.get("EXTRA")}
lock = threading.Lock()


class Counter(Hooks):
    def prepare(self, format):
        return b"early\nfrom %d" % os.getpid()

    def save(self, format):
        lock.acquire()
        return Snapshot(b"%d" % facts["count"])

    def restore(self, snapshot, format):
        facts.update(count=int(snapshot.state), format=format)

    def release(self):
        lock.release()

    resume = release

    def failed(self, error):
        print(f"hook saw: {error}", flush=True)


def talk(sock, hold):
    with hold, sock, sock.makefile("rwb", buffering=0) as lines:
        for line in lines:
            answer = {}
            if line == b"upgrade\n":
                try:
                    answer = {"report": upgrader.upgrade()._asdict()}
                except UpgradeError as error:
                    answer = {"error": str(error)}
            elif line == b"await predecessors\n":
                upgrader.wait_for_predecessors()
            elif line == b"send\n":
                to_successor.send(b"from %d" % os.getpid())
            elif line == b"receive\n":
                answer = {"received": from_predecessor.recv(99).decode()}
            with lock:
                facts["count"] += line == b"count\n"
            lines.write(json.dumps(facts | answer).encode() + b"\n")


def accept_from(listener, **options):
    for sock, _ in upgrader.accept(listener, **options):
        threading.Thread(target=talk, args=(sock, upgrader.hold()), daemon=True).start()


with Upgrader(
    control_socket=folder / "control",
    pid_file=folder / "pid",
    partial_stop_signals=[signal.SIGUSR2],
    **settings.get("options", {}),
) as upgrader:
    tcp = upgrader.listen_tcp(
        "127.0.0.1",
        settings.get("port", 0),
        configure=lambda sock: facts["configured"].append(sock.getsockname()),
    )
    udp = upgrader.listen_udp("127.0.0.1", 0)
    packets = upgrader.listen_unix(folder / "packets", kind=socket.SOCK_SEQPACKET)
    unix = [upgrader.listen_unix(folder / name) for name in settings.get("unix", [])]
    from_predecessor, to_successor = upgrader.datagram_pair("late")
    fd = upgrader.take("journal")
    journal = (folder / "journal").open("ab", 0) if fd is None else os.fdopen(fd, "ab", 0)
    upgrader.pass_on("journal", journal)
    journal.write(b"%d\n" % os.getpid())
    facts.update(
        successor=upgrader.is_successor,
        early=upgrader.early_state and upgrader.early_state[0].decode(),
        inodes=[os.fstat(sock.fileno()).st_ino for sock in (tcp, udp, packets)],
        activated=[sock.getsockname()[1] for sock in upgrader.activated("web")],
    )
    if "raise" in settings:
        raise ValueError(settings["raise"])
    if "exit" in settings:
        os._exit(settings["exit"])
    if "gate" in settings:
        print(f"process {os.getpid()} is at the gate", flush=True)
        while not (folder / "gate").exists():
            time.sleep(0.01)
    upgrader.ready(None if settings.get("no hooks") else Counter())
    for listener in unix:
        threading.Thread(target=accept_from, args=[listener], kwargs={"through_stop": True}).start()
    print(f"process {os.getpid()} serves port {tcp.getsockname()[1]}", flush=True)
    accept_from(tcp)
    print(f"process {os.getpid()} was {upgrader.wait().value}", flush=True)
    print(f"process {os.getpid()} drained: {upgrader.drain(settings.get('drain'))}", flush=True)
