import contextlib
import http.client
import json
import sys

import pytest

from tests.support.waiting import PATIENCE, wait_until
from tests.upgrade_library.harness import EXAMPLES, Load, gone, receive


@pytest.mark.slow
def test_no_request_fails_while_fastapi_is_upgraded(launch, tmp_path):
    service = launch([sys.executable, EXAMPLES / "web.py", 0, tmp_path / "control"])
    served_by = set()

    def client(path, keep_alive):
        """http.client never retries, so a connection closed under a request fails the test."""
        connection = http.client.HTTPConnection("127.0.0.1", service.port, timeout=PATIENCE)
        stack.callback(connection.close)

        def post():
            connection.request("POST", path)
            response = connection.getresponse()
            assert response.status == 200
            served_by.add(json.loads(response.read())["pid"])
            if not keep_alive:
                connection.close()

        return post

    pids = [service.first_pid]
    kinds = [("/", True)] * 4 + [("/", False)] * 2 + [("/?seconds=0.2", True)]
    with contextlib.ExitStack() as stack, Load([client(*kind) for kind in kinds]) as load:
        for _ in range(3):
            load.await_progress()
            with service.connect() as idle:
                load.await_progress()
                pids.append(service.upgrade()["pid"])
                idle.settimeout(0.5)
                with pytest.raises(TimeoutError):  # Uvicorn's own shutdown would have closed it.
                    idle.recv(1)
                idle.settimeout(PATIENCE)
                idle.sendall(b"POST / HTTP/1.1\r\nHost: example\r\n\r\n")
                assert receive(idle, 9999).endswith(b'{"pid":%d}' % pids[-2])
            wait_until(lambda: gone(pids[-2]))
    assert served_by == set(pids)
    service.ask("stop")
    wait_until(lambda: gone(pids[-1]))
    assert "Traceback" not in service.log
