from typing import TypeVar

_T = TypeVar("_T")

def load_ciphers(library: str | None, /) -> bool: ...
def by_loop(
    connections: tuple[_T, ...], data: bytes | tuple[bytes, ...], /
) -> list[tuple[_T, int | bytes]]: ...
def by_ring(
    connections: tuple[_T, ...], data: bytes | tuple[bytes, ...], /
) -> list[tuple[_T, int | bytes]]: ...
