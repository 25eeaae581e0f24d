"""The few pure functions over bytes that a profile names. Each is compiled, and has a twin in `twins.py`.

A parser here knows only the usual form of its input. It returns None for any other, good or bad, and the
caller then takes the long way, where all the rules are.
"""

import _hashlib

from keepwire.speedups.twins import is_hmac, parse_get, parse_publish, parse_text_frame, text_frame

__all__ = ["is_compiled", "is_hmac", "parse_get", "parse_publish", "parse_text_frame", "text_frame"]

try:
    from keepwire.speedups._compiled import load_hashes, parse_get, parse_text_frame, text_frame
except ImportError:
    is_compiled = False
else:
    # An interpreter that has libcrypto built in may not export it.
    if is_compiled := load_hashes(getattr(_hashlib, "__file__", None)):
        from keepwire.speedups._compiled import is_hmac, parse_publish
