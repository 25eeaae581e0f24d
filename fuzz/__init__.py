"""Coverage-guided fuzzing of every parser that we wrote: `python -m fuzz TARGET [libFuzzer's options]`."""
