"""Sockets, files, processes and systemd, for every program here. Only the standard library is used."""
