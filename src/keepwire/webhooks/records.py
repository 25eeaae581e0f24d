"""What the journal stores and an upgrade carries. Other releases read it: add fields only with defaults."""

from typing import Literal

from msgspec import Struct

Status = Literal["sending", "retrying", "delivered", "failed", "refused", "dropped", "abandoned"]


class Event(Struct, frozen=True, gc=False):
    name: str
    channel: str
    text: str  # The whole event, as JSON.


class Report(Struct, frozen=True, gc=False):
    """The latest news of a delivery."""

    id: str
    url: str
    events: tuple[str, ...]
    status: Status
    http_status: int | None
    error: str | None
    attempts: int
    time: float  # In Unix seconds.


class Delivery(Struct, frozen=True, order=True, gc=False, omit_defaults=True):
    """One request, however often it is tried. Deliveries sort by when they are due, then by age."""

    due: float  # By time.monotonic(), as is `expires`.
    id: str
    app: str
    hook: str  # See hooks.Hook.key.
    url: str  # Fit to show: the real one is looked up at each attempt.
    events: tuple[Event, ...]
    size: int
    expires: float
    attempts: int = 0
    place: int = 0  # Of its webhook among the app's, by which it is found again if its URL is corrected.
    ending: Report | None = None  # Once it has been given up.


class Queued(Struct, frozen=True, tag="webhook-queued"):
    """A part of one endpoint's queue."""

    deliveries: tuple[Delivery, ...]


class Absent(Struct, frozen=True, tag="webhook-absent"):
    """See presence.Absences."""

    leaving: dict[str, float]
    missing: dict[str, float]
    awaited: frozenset[str]


class Misses(Struct, frozen=True, tag="webhook-misses"):
    merged_until: dict[str, float]


class Unsaved(Struct, frozen=True, tag="webhook-unsaved"):
    """Changes that the journal has yet to write. None removes an entry."""

    announced: dict[str, bool | None]
    deliveries: dict[str, Delivery | None]
    given_up: dict[str, Delivery | None] = {}


class Tally(Struct, frozen=True, tag="webhook-tally"):
    """One app's counters and recent reports."""

    app: str
    counters: dict[str, int]
    reports: tuple[Report, ...]


class Lost(Struct, frozen=True, tag="webhook-lost"):
    """Deliveries that were given up, and can still be retried by hand."""

    deliveries: tuple[Delivery, ...]


Record = Queued | Absent | Misses | Unsaved | Tally | Lost
