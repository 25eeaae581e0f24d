from keepwire.speedups.twins import is_hmac as is_hmac
from keepwire.speedups.twins import parse_get as parse_get
from keepwire.speedups.twins import parse_publish as parse_publish
from keepwire.speedups.twins import parse_text_frame as parse_text_frame
from keepwire.speedups.twins import text_frame as text_frame

def load_hashes(path: str | None, /) -> bool: ...
