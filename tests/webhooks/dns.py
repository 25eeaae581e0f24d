import socket
import threading


def stall_slow_names(monkeypatch):
    """Every name is loopback. Those that start with "slow" wait for the event that this returns."""
    answer, look_up = threading.Event(), socket.getaddrinfo

    def stand_in_for_dns(host, *rest):
        if host.startswith("slow"):
            answer.wait()
        return look_up("127.0.0.1", *rest)

    monkeypatch.setattr(socket, "getaddrinfo", stand_in_for_dns)
    return answer
