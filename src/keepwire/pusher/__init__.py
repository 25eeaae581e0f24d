"""Pusher's side of the server: admitting a client, its session, and the HTTP API."""
