"""One look at the ordered certificate, and an order if it is due.

This is a short-lived process, so that its libraries take no memory between orders and a stop can end it.
It reads the settings on standard input, and its parent holds the lock.
"""

import json
import random
import signal
import sys
import time
from contextlib import suppress

from cryptography import x509

from keepwire.certificates.authority import Authority, explain
from keepwire.certificates.state import OrderState, certificate_digest, options_of
from keepwire.logs import log
from keepwire.net.tls.certificates import Certificate, CertificateError
from keepwire.settings.server import Settings
from keepwire.settings.tls import CertificateFiles, ordered_files
from keepwire.system import files

_HOUR = 3600
_LONGEST_BACKOFF = 4 * _HOUR
_LONGEST_RETRY_AFTER = 7 * 24 * _HOUR
_TIME_LIMIT = 600
_LEAST_LEFT = 0.3  # Of the lifetime, whatever the authority advises: the alerts begin at a quarter.


class Renewal:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._authority = settings, Authority(settings)
        self._files = ordered_files(settings.data_dir)
        # PEM allows text before its blocks. There it cannot get out of step with the certificate.
        self._origin = f"Ordered from {settings.acme_directory}\n".encode()
        state = OrderState.read(settings.data_dir)
        if (state.options, state.domains) != (options_of(settings), list(settings.domain)):
            state = OrderState(options_of(settings), list(settings.domain))
        if state.certificate != (digest := certificate_digest(settings.data_dir)):
            state.certificate, state.renew_at = digest, None
        self._state = state

    def run(self) -> None:
        state = self._state
        if chain := self._usable_chain():
            ask_again = 0.0
            if state.renew_at is None or state.renew_at > time.time():
                state.renew_at, ask_again = self._choose_time(chain)
            if state.renew_at > time.time():
                state.attempts, state.cause, state.problem = 0, "", ""
                return self._save(min(state.renew_at, ask_again))
        return self._order()

    def _usable_chain(self) -> bytes | None:
        with suppress(CertificateError, OSError):
            text, names = self._files.certificate.read_bytes(), Certificate.read(self._files).names
            if text.startswith(self._origin) and set(names) == set(self._settings.domain):
                return text
        return None

    def _choose_time(self, chain: bytes) -> tuple[float, float]:
        try:
            advised, ask_again = self._authority.renewal_advice(chain)
        except Exception as error:  # noqa: BLE001 - renewal must not depend on advice.
            log.warning("the authority gave no advice on when to renew", problem=explain(error)[1])
            advised, ask_again = self._state.renew_at, time.time() + _HOUR
        renew_at = (
            _when_left(chain, 1 / 3) if advised is None else min(advised, _when_left(chain, _LEAST_LEFT))
        )
        return renew_at, min(max(ask_again, time.time() + 60), time.time() + 24 * _HOUR)

    def _order(self) -> None:
        settings, state = self._settings, self._state
        state.attempts += 1
        backoff = min(settings.acme_retry * 2.0 ** min(state.attempts - 1, 30), _LONGEST_BACKOFF)
        backoff *= random.uniform(1, 1.1)
        self._save(time.time() + backoff)  # First, in case this process does not live to do it.
        log.info("ordering a certificate", domains=",".join(settings.domain))
        try:
            self._install(chain := self._authority.order())
        except Exception as error:  # noqa: BLE001 - the library lets many kinds through.
            state.cause, state.problem = explain(error)
            wait = max(backoff, min(self._authority.retry_at - time.time(), _LONGEST_RETRY_AFTER))
            log.error(
                "no certificate was issued", cause=state.cause, problem=state.problem, retry_in=round(wait)
            )
            self._save(time.time() + wait)
            return
        log.info("a certificate was issued", domains=",".join(settings.domain))
        state.attempts, state.cause, state.problem = 0, "", ""
        state.certificate, state.renew_at = certificate_digest(settings.data_dir), _when_left(chain, 1 / 3)
        self._save(max(min(state.renew_at, time.time() + _HOUR), time.time() + settings.acme_retry))

    def _install(self, chain: bytes) -> None:
        """Checked first, so that a bad answer does not replace a certificate that still works."""
        draft = self._files.certificate.with_suffix(".new")
        try:
            files.replace(draft, self._origin + chain, durable=True)
            if set(Certificate.read(CertificateFiles(draft, draft)).names) != set(self._settings.domain):
                raise CertificateError("it issued a certificate for other names")
            draft.replace(self._files.certificate)
        finally:
            draft.unlink(missing_ok=True)

    def _save(self, next_check: float) -> None:
        self._state.checked_at, self._state.next_check = time.time(), next_check
        self._state.write(self._settings.data_dir)


def _when_left(chain: bytes, part: float) -> float:
    leaf = x509.load_pem_x509_certificates(chain)[0]
    start, end = leaf.not_valid_before_utc.timestamp(), leaf.not_valid_after_utc.timestamp()
    return end - part * (end - start)


if __name__ == "__main__":
    signal.alarm(_TIME_LIMIT)
    given = Settings.load(json.load(sys.stdin))
    log.configure("acme", given.log_format, background=False)
    try:
        Renewal(given).run()
    except OSError as failure:
        log.error("the state of the order cannot be saved", cause="files", problem=str(failure))
        sys.exit(1)
