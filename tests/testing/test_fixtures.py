"""keepwire.testing, used as an app's tests use it."""

import psutil
import pusher
import pytest
import requests

from keepwire.testing import Server, keepwire, keepwire_server  # noqa: F401

pytestmark = pytest.mark.slow

# ruff: noqa: F811
CONFIG = """
[[apps]]
id = "7"
key = "k"
secret = "s"
channels = [{match = "kept", history = 10}]
"""


@pytest.fixture(scope="session")
def keepwire_config(tmp_path_factory):
    (path := tmp_path_factory.mktemp("testing") / "keepwire.toml").write_text(CONFIG)
    return path


@pytest.fixture
def backend(keepwire):
    return pusher.Pusher(keepwire.app_id, keepwire.key, keepwire.secret, False, keepwire.host, keepwire.port)


def test_everything_published_is_listed_whole_and_in_order(keepwire, backend):
    for start in range(0, 600, 10):
        backend.trigger_batch(
            [{"channel": "a", "name": "n", "data": str(n)} for n in range(start, start + 10)]
        )
    backend.trigger(["b", "c"], "long", text := "é☕ {" * 1000)
    assert [each.data for each in keepwire.published("a")] == list(range(600))
    assert keepwire.published(event="long") == [("b", "long", text), ("c", "long", text)]
    assert keepwire.published("a", "long") == []


def test_a_user_is_signed_in_present_and_heard(keepwire, backend):
    ann, bob = keepwire.connect("ann", {"name": "Zoë"}), keepwire.connect(9)
    ann.subscribe("presence-room")
    assert bob.subscribe("presence-room")["presence"]["hash"] == {"ann": {"name": "Zoë"}, "9": {}}
    bob.trigger("presence-room", "client-wave", {"n": 1})
    assert keepwire.published() == [("presence-room", "client-wave", {"n": 1})]
    backend.send_to_user("ann", "note", "hi")
    assert ann.receive("note").data == "hi"
    assert ann.receive().event == "client-wave"
    with pytest.raises(TimeoutError, match="pusher:member_added"):
        ann.receive(timeout=0.01)


def test_a_stranger_needs_the_apps_own_signature(keepwire, backend):
    stranger = keepwire.connect()
    with pytest.raises(RuntimeError, match="auth"):
        stranger.subscribe("private-a")
    stranger.subscribe("private-a", **backend.authenticate("private-a", stranger.socket_id))
    assert backend.channel_info("private-a")["occupied"]


def test_a_drop_cuts_only_whom_it_names(keepwire, backend):
    ann, bob, cat = (keepwire.connect(user) for user in ("ann", "bob", "cat"))
    keepwire.drop(ann.socket_id)
    keepwire.drop(user="bob")
    for client in (ann, bob):
        with pytest.raises(ConnectionError, match="no close frame"):
            client.receive()
    with pytest.raises(RuntimeError, match="no such socket"):
        keepwire.drop(user="bob")
    backend.send_to_user("cat", "still", "here")
    assert cat.receive().data == "here"


def test_a_reset_forgets_everything_and_leaks_nothing(keepwire, backend):
    worker, used = psutil.Process(keepwire._process.pid), []
    for _ in range(20):
        assert keepwire.published() == [] and backend.channels_info() == {"channels": {}}
        backend.trigger("kept", "n", "1")
        ann = keepwire.connect("ann")
        ann.subscribe("cache-a")
        ann.receive("pusher:cache_miss")
        ann.subscribe("kept", rewind=10)
        backend.trigger(["kept", "cache-a"], "n", "2")
        assert [ann.receive().data for _ in range(3)] == [1, 2, 2]
        keepwire.reset()
        with pytest.raises(ConnectionError):
            ann.receive()
        used.append(worker.num_fds() + worker.num_threads())
    assert used[-1] < used[0] + 10


@pytest.mark.parametrize(
    ("method", "route", "cause"),
    [("GET", "published?chanel=a", "chanel"), ("POST", "drop?id=1", "id"), ("POST", "auth", "user")],
)
def test_a_mistaken_control_request_names_its_fault(keepwire, method, route, cause):
    answer = requests.request(method, f"{keepwire.control_url}/{route}")
    assert answer.status_code == 400 and cause in answer.text


def test_the_controls_need_their_address(keepwire):
    assert requests.get(keepwire.control_url.rpartition("/")[0] + "/published").status_code == 404


def test_a_server_that_cannot_start_says_so(tmp_path, capfd):
    with pytest.raises(RuntimeError, match="exited with 2"):
        Server(tmp_path / "missing.toml")
    assert "missing.toml" in capfd.readouterr().err
