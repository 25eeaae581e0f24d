import asyncio
from pathlib import Path

from keepwire.doctor import host
from keepwire.doctor.finding import Finding
from keepwire.doctor.memory import check_memory
from keepwire.doctor.server import Server
from keepwire.doctor.services import check_services
from keepwire.settings.server import Settings


def examine(settings: Settings, root: Path = Path("/")) -> list[Finding]:
    """Limits are the running server's own, since a login shell's are seldom the same."""
    server = Server(settings)
    return [
        *server.check_health(),
        *host.check_descriptors(settings, server.worker_pids, root),
        *host.check_backlog(root),
        *check_memory(settings, server.pid, root),
        *server.check_send_path(),
        *host.check_clock(host.clock_state()),
        *asyncio.run(check_services(settings)),
    ]
