"""The shapes, and what keepwire's figure may be when divided by its rival's. None only shows the ratio."""

from benchmarks.shapes.client import Shape, Way

PUBLISHES, DELIVERIES = "publishes a second", "deliveries a second"
DELIVERY_CPU, PUBLISH_CPU, CONNECT_CPU = "µs a delivery", "µs a publish", "µs a connect with its subscribe"
P50, P99 = "p50 in ms", "p99 in ms"
MORE_IS_BETTER = {PUBLISHES, DELIVERIES}

# Few join at once, or the buffers of their handshakes would count as the memory of idle connections.
IDLE = Shape(15_000, 15, rate=20, seconds=0.2, publishers=1, joining=4)
IDLE_WITH_TLS = IDLE._replace(subscribers=6000)

AGAINST_BUN = {
    "steady": (Shape(1000, 1, rate=50, seconds=2, publishers=1), {DELIVERY_CPU: 0.85, P99: None}),
    "burst": (Shape(1000, 1, rate=0, seconds=2, publishers=16), {DELIVERIES: 1.5, P99: 1.25}),
    "pairs": (
        Shape(5000, 5000, rate=0, seconds=2, publishers=16),
        {PUBLISHES: 1.5, P99: None, CONNECT_CPU: 1.2},
    ),
}

_like_pairs = Shape(1000, 1000, rate=0, seconds=1, publishers=16)._replace
AGAINST_EARLIER = {
    "unpooled": (_like_pairs(way=Way.NEW_CONNECTION), {PUBLISHES: 1}),
    # Flat out, a server would be too busy to read a head before its body had come.
    "split": (_like_pairs(way=Way.BODY_APART, rate=2000, publishers=1), {PUBLISH_CPU: 1}),
    "batches": (_like_pairs(batch=10), {DELIVERIES: 1}),
    "large": (_like_pairs(size=10 * 1024), {PUBLISHES: 1}),
    "private": (_like_pairs(prefix="private-"), {PUBLISHES: 1, CONNECT_CPU: 1}),
    "presence": (_like_pairs(prefix="presence-", channels=20), {DELIVERIES: 1, CONNECT_CPU: 1}),
    "client-events": (_like_pairs(prefix="private-", channels=500, way=Way.CLIENT_EVENT), {DELIVERIES: 1}),
    "history": (_like_pairs(prefix="kept-", subscribers=100, channels=100), {PUBLISHES: 1}),
    "latency": (_like_pairs(channels=100, rate=1000), {P50: 1, P99: 1}),
    "apps": (_like_pairs(apps=1000), {PUBLISHES: 1}),
}
