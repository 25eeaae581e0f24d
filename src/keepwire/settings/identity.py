"""An app's id or an account's name can be given out again. Its identity cannot.

The first to have a name has that name as its identity, which is also what release 0.1.0 stored things under.
Each later one has an `incarnation` too.
"""

import re
from typing import Annotated

from keepwire.settings.rules import Bounds
from keepwire.settings.values import Amount

INCARNATIONS = 16**12
Incarnation = Annotated[Amount, Bounds(lt=INCARNATIONS)]
_SUFFIX = re.compile(r"~[0-9a-f]{12}\Z")


def identity_of(name: str, incarnation: int) -> str:
    return f"{name}~{incarnation:012x}" if incarnation else name


def name_in(identity: str) -> str:
    return _SUFFIX.sub("", identity)


def incarnation_in(identity: str) -> int:
    return int(identity[-12:], 16) if _SUFFIX.search(identity) else 0
