"""Pusher's names, frames and signatures, as pure functions."""
