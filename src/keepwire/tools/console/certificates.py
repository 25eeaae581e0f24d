"""What the console says of certificates: how the order stands, and what needs the operator."""

import time

from keepwire.certificates.state import OrderState, read_table, refusals_path
from keepwire.settings.server import Settings
from keepwire.tools.console.sampler import Sample
from keepwire.tools.console.workers import Json

_DAY = 86400


def order_status(settings: Settings) -> Json | None:
    if not settings.domain:
        return None
    refusals = read_table(refusals_path(settings.data_dir))
    return OrderState.read(settings.data_dir).report() | {"refusals": refusals}


def warnings(sample: Sample, order: Json | None) -> list[str]:
    found = []
    if order and order["cause"]:
        found.append(f"No new certificate for {', '.join(order['domains'])}: {order['problem']}")
    for worker in sample.workers.values():
        if problem := worker.get("certificate_problem"):
            found.append(f"A changed certificate is not used: {problem}")
        for each in worker.get("certificates", ()):
            left, whole = each["expires"] - time.time(), each["expires"] - each["starts"]
            if left < min(21 * _DAY, whole / 4):  # As KeepwireCertificateExpiring does.
                when = time.strftime("%Y-%m-%d at %H:%M UTC", time.gmtime(each["expires"]))
                found.append(
                    f"The certificate {each['file']} {'expires' if left > 0 else 'expired'} on {when}"
                )
    return list(dict.fromkeys(found))
