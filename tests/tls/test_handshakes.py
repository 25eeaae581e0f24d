import asyncio
import ssl
from datetime import UTC, datetime
from pathlib import Path

import pytest
from cryptography import x509

from keepwire.net.tls import handshakes
from keepwire.net.tls.certificates import CertificateError
from keepwire.settings.server import Settings
from tests.support import tls
from tests.support.client import Closed, handshake
from tests.support.server import APP
from tests.support.waiting import eventually
from tests.tls.peer import V12, V13, TlsSocket, split_records


def context_with(version, **changes):
    context = tls.client_context(version)
    for name, value in changes.items():
        getattr(context, f"set_{name}")(value)
    return context


async def served(rig, name="localhost", context=None):
    client = await TlsSocket(rig.wire(), context, name).shake_hands()
    return x509.load_der_x509_certificate(client.tls.getpeercert(binary_form=True))


@pytest.mark.parametrize(
    "suite", ["ECDHE-RSA-AES128-SHA256", "AES128-GCM-SHA256", "DHE-RSA-AES128-GCM-SHA256"]
)
async def test_a_suite_without_aead_or_ecdhe_is_refused(rig, tmp_path, suite):
    await rig.start(**tls.certificate(tmp_path, rsa=True))
    with pytest.raises(ssl.SSLError, match="HANDSHAKE_FAILURE"):
        await served(rig, context=context_with(V12, ciphers=suite))
    assert rig.counters["tls_handshake_failures"] == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
async def test_tls_11_is_refused(rig):
    await rig.start()
    with pytest.raises(ssl.SSLError, match="PROTOCOL_VERSION"):
        await served(rig, context=context_with(ssl.TLSVersion.TLSv1_1, ciphers="ALL:@SECLEVEL=0"))


async def test_alpn_is_http_11_and_no_session_can_be_resumed(rig):
    await rig.start()
    client = await TlsSocket(rig.wire(), context_with(V13, alpn_protocols=["h2", "http/1.1"])).join()
    assert client.tls.selected_alpn_protocol() == "http/1.1" and not client.tls.session.has_ticket
    with pytest.raises(ssl.SSLError):
        await served(rig, context=context_with(V13, alpn_protocols=["h2"]))


async def test_plain_http_gets_a_readable_answer(rig):
    await rig.start()
    wire = rig.wire()
    await wire.write(handshake(APP))
    answer = await wire.response()
    assert (answer.status, answer.text) == (400, "this port speaks TLS; use https:// or wss://\n")


@pytest.mark.parametrize(
    "wire",
    [b"\x80\x2e\1", b"\x16\3\1\0\4\1\0\0\0", b"\x16\3\1\0\0" * 70, b"\x16\3\1\xff\xff" + bytes(70_000)],
    ids=len,
)
async def test_nonsense_is_closed_and_counted(rig, wire):
    await rig.start()
    client = rig.wire()
    await client.write(wire)
    await client.read_to_end()
    assert rig.counters["tls_handshake_failures"] == 1


async def test_a_request_may_come_with_finished(rig):
    await rig.start()
    client = rig.client(V13)
    finished = await client.shake_hands(hold_last=True)
    await client.wire.write(finished + client.seal(b"GET /up HTTP/1.1\r\n\r\n"))
    assert (await client.response()).text == "OK\n"


async def test_a_hello_may_come_in_many_records_and_pieces(rig):
    await rig.start()
    client = rig.client()
    (record,) = split_records(client.step()[0])
    for at in range(5, len(record), 100):
        part = record[at : at + 100]
        for piece in (record[:3], len(part).to_bytes(2) + part):
            await client.wire.write(piece)
            await asyncio.sleep(0)
    await client.join()


async def test_a_certificate_is_chosen_by_name_and_then_by_what_the_client_can_verify(rig, tmp_path):
    files = [
        tls.certificate(tmp_path, "one.test", stem="one"),
        tls.certificate(tmp_path, "*.two.test", stem="wild"),
        tls.certificate(tmp_path, "a.two.test", stem="exact"),
        tls.certificate(tmp_path, "a.two.test", stem="rsa", rsa=True),
    ]
    await rig.start(**tls.together(*files))
    one, wild, exact, rsa = (
        x509.load_pem_x509_certificate(Path(each["tls_cert"][0]).read_bytes()) for each in files
    )
    assert [await served(rig, name) for name in ("one.test", "B.two.test")] == [one, wild]
    assert await served(rig, "a.two.test", context_with(V12, ciphers="ECDHE+aECDSA")) == exact
    assert await served(rig, "a.two.test", context_with(V12, ciphers="ECDHE+aRSA")) == rsa
    trusting = tls.client_context()
    trusting.check_hostname = False
    assert [await served(rig, name, trusting) for name in ("other.test", None)] == [one, one]


def expired(folder):
    tls.certificate(folder, not_after=datetime(2020, 1, 1, tzinfo=UTC))


def with_another_key(folder):
    Path(tls.certificate(folder, stem="other")["tls_key"][0]).replace(folder / "server.key")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda folder: (folder / "server.crt").write_text("half"), "expected certificates in PEM"),
        (lambda folder: (folder / "server.key").unlink(), "No such file"),
        (with_another_key, "is not the key of the first certificate"),
        (expired, "expired on 2020-01-01"),
    ],
)
async def test_a_changed_file_is_served_and_a_bad_one_leaves_the_old_and_says_why(
    rig, tmp_path, spoil, words
):
    await rig.start()
    service, first, client = rig.node.ports.tls, await served(rig), await rig.client().join()

    def problem():
        service.reload_if_changed()
        return rig.node.ports.report()["certificate_problem"]

    spoil(tmp_path)
    assert words in await eventually(problem) and await served(rig) == first
    tls.certificate(tmp_path)
    await eventually(lambda: not problem())
    assert await served(rig) != first and await client.sync() == []


@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf", b"Bag Attributes\n    name: x\n"])
def test_one_file_may_hold_the_key_and_the_chain_as_windows_saves_it(tmp_path, start):
    tls.certificate(tmp_path)
    text = start + (tmp_path / "server.key").read_bytes() + (tmp_path / "server.crt").read_bytes()
    (tmp_path / "all.pem").write_bytes(text.replace(b"\n", b"\r\n"))
    loaded = handshakes.load_certificates(Settings(tls_cert=[tmp_path / "all.pem"]))
    assert [each["names"] for each in loaded.report()] == [("localhost",)]
    with pytest.raises(CertificateError, match="expected a private key"):
        handshakes.load_certificates(Settings(tls_cert=[tmp_path / "server.crt"]))


async def test_stalled_handshakes_make_way_and_addresses_take_turns(rig, monkeypatch):
    await rig.start()
    service, hello = rig.node.ports.tls, rig.client().step()[0]
    service._places = 4
    monkeypatch.setattr(handshakes, "_PATIENCE", 7200)
    monkeypatch.setattr(handshakes, "_PATIENCE_WITH_GREEDY", 3600)
    for _ in range(40):
        await rig.wire().write(hello)
    await eventually(lambda: sum(map(len, service._waiting.values())) == 36)
    scheduler = rig.node.scheduler
    elsewhere = next(
        each for each in map(str, range(99)) if scheduler.share_of_address(each) not in service._waiting
    )
    joined = asyncio.create_task(TlsSocket(rig.wire(elsewhere)).join())
    await eventually(lambda: len(service._waiting) == 2)
    assert len(service._running) == 4
    for stalled in list(service._running)[:2]:
        service._running[stalled] -= 3600
    await joined
    assert rig.counters["tls_handshakes_cut"] == 2


async def test_a_handshake_that_never_ends_is_closed(rig):
    await rig.start(request_timeout=0.1)
    silent, stalled = rig.wire(), rig.wire()
    await stalled.write(rig.client().step()[0])
    await stalled.read_to_end()
    with pytest.raises(Closed):
        await silent.read(1)
    await eventually(
        lambda: not rig.node.ports.tls._running and not rig.node.reactor.streams.unfinished_records.used
    )


async def test_no_more_handshakes_are_cut_than_wait_and_none_that_has_ended(rig, monkeypatch):
    await rig.start()
    service, clients = rig.node.ports.tls, [rig.client(V13) for _ in range(4)]
    service._places, finished = 4, [await each.shake_hands(hold_last=True) for each in clients]
    last = rig.stream_of(clients[-1]).handler
    monkeypatch.setattr(handshakes, "_PATIENCE", 0)
    await rig.client().join()
    for client, flight in zip(clients[1:], finished[1:], strict=True):
        await client.wire.write(flight)
        await client.join()
    last.cut()
    assert await clients[-1].sync() == [] and rig.counters["tls_handshakes_cut"] == 1


async def test_one_bad_file_does_not_keep_another_from_being_renewed(rig, tmp_path):
    await rig.start(**tls.together(*(tls.certificate(tmp_path, f"{n}.test", stem=n) for n in "ab")))
    a, b = await served(rig, "a.test"), await served(rig, "b.test")
    (tmp_path / "a.crt").write_text("")
    tls.certificate(tmp_path, "b.test", stem="b")
    rig.node.ports.tls.certificates.reload()
    assert await served(rig, "a.test") == a and await served(rig, "b.test") != b
