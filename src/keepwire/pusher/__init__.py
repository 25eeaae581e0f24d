"""Pusher on the wire: the handshake, a socket's session, and the HTTP API."""
