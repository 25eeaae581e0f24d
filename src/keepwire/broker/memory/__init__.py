"""The broker of a node on its own."""
