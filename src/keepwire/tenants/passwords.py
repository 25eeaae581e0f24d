"""Accounts' passwords. Argon2 is imported at first use, which most processes never reach."""

from functools import cache
from typing import TYPE_CHECKING

from keepwire.tenants.errors import Invalid

if TYPE_CHECKING:
    from argon2 import PasswordHasher

_LENGTHS = range(8, 1025)


@cache
def _hasher() -> "PasswordHasher":
    from argon2 import PasswordHasher

    # OWASP's choice for Argon2id. The library's own takes 64 MB a login, too much for a small machine.
    return PasswordHasher(time_cost=2, memory_cost=19 * 1024, parallelism=1)


def digest(password: str) -> str:
    if len(password) not in _LENGTHS:
        raise Invalid(("password", f"expected {_LENGTHS[0]} to {_LENGTHS[-1]} characters"))
    return _hasher().hash(_as_bytes(password))


def matches(stored: str | None, password: str) -> bool:
    """Takes as long without a stored digest, so that timing does not tell which accounts exist."""
    from argon2.exceptions import InvalidHashError, VerificationError

    if stored is None:
        _hasher().hash(_as_bytes(password))
        return False
    try:
        return _hasher().verify(stored, _as_bytes(password))
    except (VerificationError, InvalidHashError):
        return False


def _as_bytes(password: str) -> bytes:
    return password.encode(errors="surrogatepass")
