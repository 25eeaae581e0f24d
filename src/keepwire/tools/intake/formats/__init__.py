"""What agents send, read into what the checks and the back ends take. Nothing here does any I/O."""
