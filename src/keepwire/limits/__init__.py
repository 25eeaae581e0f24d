"""Rate limiters. None of them reads a clock of its own accord, so all can be tested with a fake one."""
