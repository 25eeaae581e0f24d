"""Channels, presence, users, history and counters. Nothing here opens a socket."""
