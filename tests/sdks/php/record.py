"""Records what the official PHP SDK sends to a real server, as requests.json.

PUSHER_PHP_AUTOLOAD=vendor/autoload.php python -m tests.sdks.php.record
"""

import asyncio
import json
from pathlib import Path

from tests.sdks.drivers import Driver
from tests.support.proxy import Proxy
from tests.support.server import APP, Server

ORDER = {"id": 7, "note": 'café "☕" \\ </𝄞>'}
EVENT = {"name": "App\\Events\\OrderPaid", "data": ORDER}
COUNTS = "user_count,subscription_count"
CALLS = {
    "one channel": ("trigger", {"channels": ["orders"], **EVENT}),
    "several channels": ("trigger", {"channels": ["orders", "presence-room"], "socket_id": "1.1", **EVENT}),
    "counts": ("trigger", {"channels": ["presence-room"], "info": COUNTS, **EVENT}),
    "encrypted": ("trigger", {"channels": ["private-encrypted-orders"], **EVENT}),
    "batch": ("batch", {"events": [{"channel": name, **EVENT} for name in ("orders", "presence-room")]}),
    "send to user": ("send_to_user", {"user": "7", **EVENT}),
    "channels": ("channels", {"prefix": "presence-", "info": "user_count"}),
    "no channels": ("channels", {"prefix": "presence-a=b,c@d;", "info": "user_count"}),
    "channel": ("channel", {"channel": "presence-room", "info": COUNTS}),
    "users": ("users", {"channel": "presence-room"}),
    "terminate": ("terminate", {"user": "7"}),
}


async def main():
    requests = {}
    with (
        Server({"apps": [APP.config(subscription_count=True)]}) as server,
        Proxy(server.port) as proxy,
        Driver("php", f"127.0.0.1:{proxy.port}") as php,
    ):
        for name, (call, arguments) in CALLS.items():
            await php.call(call, **arguments)
            requests[name] = proxy.uploaded.decode()
            proxy.uploaded.clear()
    Path(__file__).with_name("requests.json").write_text(json.dumps(requests, indent=2) + "\n")


if __name__ == "__main__":
    asyncio.run(main())
