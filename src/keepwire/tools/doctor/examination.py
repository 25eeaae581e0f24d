import asyncio
from pathlib import Path

from keepwire.settings.server import Settings
from keepwire.tools.doctor import host
from keepwire.tools.doctor.finding import Finding
from keepwire.tools.doctor.memory import check_memory
from keepwire.tools.doctor.server import Server
from keepwire.tools.doctor.services import check_services
from keepwire.tools.doctor.tls import check_tls


def examine(settings: Settings, root: Path = Path("/"), ca_file: Path | None = None) -> list[Finding]:
    """Checks the running server's resource limits, since this shell's are seldom the same."""
    server = Server(settings)
    return [
        *server.check_health(),
        *host.check_descriptors(settings, server.worker_pids, root),
        *host.check_backlog(root),
        *check_memory(settings, server.pid, root, server.worker_stats),
        *server.check_send_path(),
        *check_tls(settings, server, ca_file),
        *host.check_clock(host.clock_state()),
        *asyncio.run(check_services(settings)),
    ]
