"""The process that holds the connections: wiring, snapshot and restore."""
