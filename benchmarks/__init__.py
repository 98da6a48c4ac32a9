"""Speed and memory, beside other libraries. Run ``python -m benchmarks --help``."""
