"""What holds on the console's port, whichever process answers."""

import json
from collections.abc import Iterable

MAX_CONNECTIONS = 1000
MAX_HEAD = 32 * 1024
MAX_HEADERS = 100
PATIENCE = 30.0
BUFFER = 32 * 1024  # Of a socket, which also bounds one read.
LAST_REQUESTS_SECONDS = 0.5  # At a stop, for those that are on their way.
NICENESS = 5  # Beside a saturated worker it gets a quarter of the core, enough for 100 polls a second.
MONITORING = (b"/up", b"/stats", b"/metrics")
SIGN_IN, BAD_TOKEN = "send Authorization: Bearer TOKEN, or sign in", "the token is not valid"

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
HEADERS = [
    (b"content-security-policy", _POLICY.encode()),
    (b"cross-origin-opener-policy", b"same-origin"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"referrer-policy", b"no-referrer"),
    (b"x-content-type-options", b"nosniff"),
]


def failure(cause: str, message: str, problems: Iterable[tuple[str, str]] = ()) -> bytes:
    listed = [{"path": path, "text": text} for path, text in problems]
    return json.dumps({"error": message, "cause": cause, "problems": listed}).encode()
