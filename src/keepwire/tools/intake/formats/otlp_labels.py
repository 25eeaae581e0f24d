"""Which labels a series from OTLP gets: its point's attributes, its scope's and its resource's.

A pod's resource alone can fill the back end's limit on labels. Then the attributes that queries need least
move to the series `target_info`, and `resource.id` stands for them, so that no two series become one.
"""

import base64
import json
import math
from collections.abc import Iterable
from decimal import Decimal
from functools import cached_property

from opentelemetry.proto.common.v1.common_pb2 import AnyValue, InstrumentationScope, KeyValue
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from xxhash import xxh3_64_hexdigest

from keepwire.protocol.patterns import matches
from keepwire.tools.intake.formats.remote_write import MAX_VALUE, NAME, Labels, with_extra

_ID = b"resource.id"
_MOST_MOVED = 256  # Twice what an SDK allows itself. Each series takes time for each of them.
# By their beginnings. Attributes that are in neither list are the tenant's own, and rank between the two.
_MOST_NEEDED = (b"service.", b"deployment.", b"k8s.namespace.", b"k8s.pod.name", b"k8s.deployment.name")
_LEAST_NEEDED = (b"k8s.", b"cloud.", b"host.", b"container.", b"os.", b"process.", b"telemetry.")


class Labeller:
    def __init__(self, dropped: tuple[str, ...], extra: Labels, max_labels: int) -> None:
        self.extra, self.max_labels = extra, max_labels
        self._dropped = dropped
        self._verdicts: dict[str, bool] = {}

    def origin(self, resource: Resource) -> "Origin":
        return Origin(self, self.labels(resource.attributes))

    def labels(self, attributes: Iterable[KeyValue], prefix: str = "") -> Labels:
        return self.kept((prefix + each.key, _text(_plain(each.value))) for each in attributes)

    def kept(self, pairs: Iterable[tuple[str, str]]) -> Labels:
        return {
            name.encode(): text.encode()
            for name, text in pairs
            if text and not (self._dropped and self._drops(name))
        }

    def _drops(self, name: str) -> bool:
        if name not in self._verdicts:
            if len(self._verdicts) > 1000:
                self._verdicts.clear()
            self._verdicts[name] = any(matches(pattern, name) for pattern in self._dropped)
        return self._verdicts[name]


class Origin:
    """A resource, and the scope of it that is being read."""

    def __init__(self, labeller: Labeller, resource: Labels) -> None:
        self._labeller, self._resource = labeller, resource
        self._too_long = {name for name, value in resource.items() if len(value) > MAX_VALUE}
        self._scope: Labels = {}
        self._scopes = 0
        self._first_scope_of: dict[int, int] = {}  # By the hash of a metric's name.
        self._has_moved_any = False

    def enter(self, scope: InstrumentationScope) -> None:
        named = self._labeller.kept([("scope.name", scope.name), ("scope.version", scope.version)])
        self._scope = named | self._labeller.labels(scope.attributes, "scope.attributes.")
        self._scopes += 1

    def is_namesake(self, metric: bytes) -> bool:
        """Whether an earlier scope had a metric of that name."""
        return self._first_scope_of.setdefault(hash(metric), self._scopes) != self._scopes

    def around(self, own: Labels, is_namesake: bool) -> Labels:
        """`own` are the point's labels, with the name."""
        resource, limit = self._resource, self._labeller.max_labels
        # What the point overrides must still tell resources apart.
        hidden = {
            b"resource." + name: resource[name] for name in own if resource.get(name, own[name]) != own[name]
        }
        plain = with_extra(resource | own, self._labeller.extra)
        whole = self._scope | hidden | plain
        if not self._too_long:
            if len(whole) <= limit:
                return whole
            if len(plain) <= limit and not (is_namesake or hidden):  # Queries may rely on all of these.
                return dict(list(self._scope.items())[: limit - len(plain)]) | plain
        if len(resource) > _MOST_MOVED:
            return whole
        whole[_ID] = self._id
        for name in self._movable:
            is_replaced = name in own or name in self._labeller.extra
            if not is_replaced and (len(whole) > limit or name in self._too_long):
                whole.pop(name, None)
        self._has_moved_any |= len(whole) <= limit
        return whole

    def target_info(self) -> Labels | None:
        if not self._has_moved_any:
            return None
        extra = self._labeller.extra
        names = self._movable[: max(self._labeller.max_labels - 2 - len(extra), 0)]
        cut = {name: self._resource[name][:MAX_VALUE].decode(errors="ignore").encode() for name in names}
        return cut | extra | {NAME: b"target_info", _ID: self._id}

    @cached_property
    def _id(self) -> bytes:
        return xxh3_64_hexdigest(repr(sorted(self._resource.items())).encode()).encode()

    @cached_property
    def _movable(self) -> list[bytes]:
        """The least needed first."""

        def need(name: bytes) -> tuple[bool, int, bytes]:
            rank = next((-place for place, start in enumerate(_LEAST_NEEDED) if name.startswith(start)), 1)
            return name not in self._too_long, 2 if name.startswith(_MOST_NEEDED) else rank, name

        return sorted(self._resource.keys() - {_ID, NAME}, key=need)


def _plain(value: AnyValue) -> object:
    match kind := value.WhichOneof("value"):
        case None:
            return ""
        case "array_value":
            return [_plain(each) for each in value.array_value.values]
        case "kvlist_value":
            return {each.key: _plain(each.value) for each in value.kvlist_value.values}
        case "bytes_value":
            return base64.b64encode(value.bytes_value).decode()
    return getattr(value, kind)


def _text(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, float):
        return decimal(value)
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def decimal(number: float) -> str:
    if not math.isfinite(number):
        return "NaN" if math.isnan(number) else "+Inf" if number > 0 else "-Inf"
    return format(Decimal(repr(number)), "f").removesuffix(".0")
