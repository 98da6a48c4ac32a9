"""Short programs that use the library. Run one as ``python -m examples.NAME``."""
