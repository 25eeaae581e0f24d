"""What tests and benchmarks share. Nothing here imports keepwire, so it checks the server from outside."""
