"""The REST API, a module for each kind of thing. A route that blocks is a plain function, run on a thread."""
