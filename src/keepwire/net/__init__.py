"""The connection layer. Only it sees descriptors and frames; those above it see links and requests."""
