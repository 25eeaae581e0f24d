"""Real TLS clients. Each checks the certificate, and gives the test a Pusher client for each suite."""
