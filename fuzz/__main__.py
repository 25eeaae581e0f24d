import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["keepwire.net", "keepwire.protocol", "keepwire.speedups"]):
    from fuzz.targets import TARGETS

if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
    sys.exit(f"usage: python -m fuzz {'|'.join(TARGETS)} [-max_total_time=SECONDS] [CORPUS_FOLDER]")
target, seeds = TARGETS[sys.argv[1]]
corpus = Path(tempfile.mkdtemp(prefix="keepwire-fuzz-"))  # libFuzzer exits without running any clean-up.
for number, seed in enumerate(seeds):
    (corpus / str(number)).write_bytes(seed)
atheris.Setup([sys.argv[0], *sys.argv[2:], str(corpus)], target)
atheris.Fuzz()
