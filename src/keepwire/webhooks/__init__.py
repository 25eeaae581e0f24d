"""Deciding on webhooks and delivering them. `service.Webhooks` is the way in."""
