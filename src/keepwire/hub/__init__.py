"""Channels, presence and users. The hub knows a client only by its link, and never sees a socket."""
