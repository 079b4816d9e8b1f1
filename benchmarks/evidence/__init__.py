"""Task accuracy against speed: `python -m benchmarks.evidence --help`."""
