"""The connection layer: descriptors, WebSocket and HTTP framing, outboxes and fan-out."""
