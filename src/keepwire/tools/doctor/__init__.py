"""`keepwire doctor`: checks of a host, a configuration and the running server. They change nothing."""
