"""A Pusher-compatible realtime server that keeps its connections.

The public Python interface is `keepwire.upgrade`, `keepwire.testing` and `__version__`. Every other
module is private to the `keepwire` command and may change in any release.
"""

# The keeper imports this file, so it must import nothing.
__version__ = "0.2.0"
__all__ = ["__version__"]
