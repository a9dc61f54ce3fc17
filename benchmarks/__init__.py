"""Time and memory of every feature: `python -m benchmarks --help`."""
