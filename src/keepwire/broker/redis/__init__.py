"""Many nodes as one server: the Redis forms of the broker, presence, history and the limiter."""
