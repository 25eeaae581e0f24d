"""TLS whose connections can move to another process. docs/security.md says what is ours and what is not.

OpenSSL makes the handshake (`negotiation`). Then we take its keys, and protect the records ourselves
(`record_layer`). Only a worker that serves TLS imports this package.
"""
