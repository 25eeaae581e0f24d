"""`keepwire serve --ephemeral`: a worker for an app's tests, and the routes that control it."""
