"""The official Python SDK, as ../drivers.py describes."""

import json
import sys

from pusher import Pusher
from pusher.errors import PusherError

address, app_id, key, secret, master_key = sys.argv[1:]
host, port = address.split(":")
sdk = Pusher(
    app_id,
    key,
    secret,
    ssl=False,
    host=host,
    port=int(port),
    timeout=60,
    encryption_master_key_base64=master_key,
)

CALLS = {
    "trigger": lambda channels, name, data, socket_id=None: sdk.trigger(channels, name, data, socket_id),
    "batch": lambda events: sdk.trigger_batch(events),
    "send_to_user": lambda user, name, data: sdk.send_to_user(user, name, data),
    "channels": lambda prefix, info: sdk.channels_info(prefix, info.split(",")),
    "channel": lambda channel, info: sdk.channel_info(channel, info.split(",")),
    "users": lambda channel: sdk.users_info(channel),
    "terminate": lambda user: sdk.terminate_user_connections(user),
    "authorize": lambda socket_id, channel, user=None: sdk.authenticate(
        channel, socket_id, user and {"user_id": user, "user_info": {"name": "Zoë"}}
    ),
    "authenticate": lambda socket_id, user: sdk.authenticate_user(socket_id, {"id": user}),
    "webhook": lambda headers, body: sdk.validate_webhook(
        headers["X-Pusher-Key"], headers["X-Pusher-Signature"], body
    )["events"],
}

for line in sys.stdin:
    request = json.loads(line)
    try:
        answer = {"result": CALLS[request.pop("call")](**request)}
    except PusherError as error:
        answer = {"error": str(error)}
    print(json.dumps(answer, default=bytes.decode), flush=True)
