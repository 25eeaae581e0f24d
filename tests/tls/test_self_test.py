from keepwire.settings.server import Settings
from keepwire.settings.tls import ordered_files
from keepwire.system import files
from keepwire.worker.selftest import self_test


async def test_a_damaged_ordered_certificate_does_not_fail_it(tmp_path):
    (tmp_path / "run").mkdir()
    files.replace(ordered_files(tmp_path).certificate, b"-----BEGIN")
    assert await self_test(Settings(data_dir=tmp_path, domain=("ws.test",), send_path="c")) is None
