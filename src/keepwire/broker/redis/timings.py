"""How long the cluster waits for things, in seconds.

The values depend on each other, so they share one scale. Tests shorten it; all nodes must use the same.
"""

import os

_SCALE = float(os.environ.get("_KEEPWIRE_CLUSTER_TIME_SCALE", 1))

LEASE = 8 * _SCALE  # A node that has not renewed its lease for this long is dead.
RENEW = 0.5 * _SCALE
REDIAL = 0.25 * _SCALE
# After an outage every node needs a moment to come back. Until then, none is taken for dead or absent.
SETTLE = 3 * _SCALE
REAP = 3 * _SCALE  # If a node has not finished clearing up after a dead one by then, another takes over.
SWEEP = 5 * _SCALE  # Between two rounds of upkeep for an app.
LIVENESS_CHECK = 0.5 * _SCALE
ASK_SENTINELS = 1 * _SCALE
