"""What strangers can make the intake's port hold."""

import asyncio
from types import SimpleNamespace

import pytest

from tests.intake.formats import PATHS
from tests.intake.rig import Client, app, intake_in_thread
from tests.support.waiting import eventually

HALF_SENT = b"POST /api/v1/write HTTP/1.1\r\nHost: a\r\n"
HEADERS = b"".join(b"A%d: %s\r\n" % (number, b"a" * 8000) for number in range(10))


@pytest.fixture
def intake(tmp_path, mock_backends, store):
    entry = app()
    config = {"apps": [entry], "intake": mock_backends | {"max_connections": 20}}
    with intake_in_thread(tmp_path, config) as (address, service):
        yield SimpleNamespace(
            address=address,
            tenant=Client(None, entry["id"], address=address),
            refusals=lambda: service._stats()["without_token"]["refusals"],
        )


async def test_half_sent_requests_give_way_to_a_tenant(intake, open_socket):
    sockets = [await open_socket(intake) for _ in range(20)]
    for socket in sockets:
        await socket.write(HALF_SENT)
    assert (await asyncio.to_thread(intake.tenant.send, PATHS[0], "up")).status == 204
    assert intake.refusals() == {"max_connections": 1}
    for socket in sockets:
        socket.abort()


@pytest.mark.parametrize("earlier", [0, 2])
async def test_a_head_of_many_long_lines_is_cut_off(intake, open_socket, earlier):
    socket = await open_socket(intake)
    for _ in range(earlier):
        await socket.write(b"GET /up HTTP/1.1\r\nHost: a\r\n" + HEADERS[: len(HEADERS) // 2] + b"\r\n")
        assert (await socket.response()).status == 200
    await socket.write(HALF_SENT + HEADERS)
    await eventually(lambda: intake.refusals() == {"bad_http": 1})
