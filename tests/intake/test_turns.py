"""One tenant's decoding must leave room for its neighbours'."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from keepwire.settings.intake import Intake
from keepwire.settings.tenancy import App
from keepwire.tenants.policy import AccountQuota, AppPolicy
from keepwire.tools.intake import turns
from keepwire.tools.intake.decoding import Decoding
from keepwire.tools.intake.ledger import Ledger
from keepwire.tools.intake.refusals import Refused
from tests.intake.formats import PATHS
from tests.intake.rig import Client, app, intake_in_thread
from tests.support.waiting import PATIENCE, wait_until

REMOTE_WRITE, *SLOW_PATHS = PATHS


@pytest.fixture
def serve(stack, tmp_path, mock_backends, store):
    """Gives the service, the clients of one account's four apps, and a neighbour's."""

    def serve(**settings):
        apps = [*(app(account="heavy") for _ in range(4)), app()]
        config = {"accounts": [{"name": "heavy"}], "apps": apps, "intake": mock_backends | settings}
        address, service = stack.enter_context(intake_in_thread(tmp_path, config))
        *heavy, neighbour = (Client(None, each["id"], address=address) for each in apps)
        return service, heavy, neighbour

    return serve


def test_an_accounts_apps_together_hold_one_decode(serve, monkeypatch):
    service, heavy, neighbour = serve(max_decodes=4)
    finish, records = threading.Event(), Decoding._unpack

    def slowly(*arguments):
        finish.wait()
        return records(*arguments)

    monkeypatch.setattr(Decoding, "_unpack", slowly)
    monkeypatch.setattr(turns, "_TIMEOUT", PATIENCE)
    with ThreadPoolExecutor(4) as pool:
        try:
            held = [pool.submit(each.send, PATHS[3], "slow") for each in heavy]
            wait_until(lambda: all(service._ledgers[each.id].decoding.locked() for each in heavy))
            assert neighbour.send(REMOTE_WRITE, "up").status == 204
        finally:
            finish.set()
    assert [each.result().status for each in held] == [200] * 4


@pytest.mark.parametrize("path", SLOW_PATHS, ids=lambda path: path.url)
@pytest.mark.parametrize("corrupt", [False, True])
def test_an_account_that_has_used_its_share_of_cpu_can_send_only_remote_write(serve, path, corrupt):
    _, heavy, neighbour = serve(decode_share=1e-9)  # Any one request overdraws it.
    body = b"\x0a\xff" if corrupt else path.body("up")
    assert heavy[0].post(path.url, body, path.headers).status == (400 if corrupt else path.success)
    for each in SLOW_PATHS:
        answer = heavy[1].send(each, "up")
        assert (answer.status, answer.cause, answer.headers["Retry-After"]) == (503, "busy", "5")
    assert heavy[1].send(REMOTE_WRITE, "up").status == 204
    assert neighbour.send(path, "up").status == path.success


async def test_a_debt_is_paid_off_by_time_and_only_then_forgotten():
    table = turns.Turns(Intake(logs_url="http://127.0.0.1:1"))
    tenant = AppPolicy(App(id="1", key="key", secret="secret"), AccountQuota(), False), Ledger(0)
    async with table.take(*tenant) as turn:
        share = turn.share
        share.paid_at = time.monotonic() + 3600
    table.forget_idle()
    with pytest.raises(Refused, match="its share"):
        async with table.take(*tenant) as turn:
            turn.share.check()
    share.paid_at -= 7200
    share.check()
    table.forget_idle()
    assert not table._shares
