"""Shapes of load on keepwire, on an earlier release and on other servers: `make bench`."""
