"""The broker of a cluster: many nodes as one server, through Redis. docs/redis-layout.md lists the keys."""
