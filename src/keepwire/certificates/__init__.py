"""Certificates outside the worker: ordering them through ACME, and serving them with Python's `ssl`."""
