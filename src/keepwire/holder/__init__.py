"""Holds a server's sockets and state between its stop and its next start. It uses only the standard library.

It is not the keeper's child, and outlives many releases, so this protocol is frozen. A client connects to
run/holder.sock and sends one request, a HELLO of system/packets.py with JSON. The answer is a WELCOME with
JSON, or FAILED with a reason.

| Command | With | Effect |
|---|---|---|
| status | | Answers with `protocol`, `hold_time` and `parcels`: each one's `id` and `label` |
| take | `label`, and a handover's end | Takes a parcel over that end, as a new process would |
| give | `id`, and a handover's end | Gives it as an old process would, and forgets it if the taker commits |
| drop | `id` | Closes its copies of a parcel's descriptors, and forgets it |

A parcel is the batches of one handover. The holder reads neither those nor the label.
"""

PROTOCOL = 1
SOCKET_NAME = "holder.sock"
# pusher-js waits this long for a pong, and the server SDKs about as long for an answer.
DEFAULT_HOLD_TIME = 30.0
MAX_HOLD_TIME = 300.0


def describe_holder(status: dict[str, object] | None) -> str:
    """The `holder` of a keeper's status, in words."""
    if status is None:
        return "none, so a restart closes every connection"
    return str(status.get("error") or f"running; a restart keeps connections for {status['hold_time']:g} s")
