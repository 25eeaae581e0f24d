"""History in a SQLite file, with its index in memory."""
