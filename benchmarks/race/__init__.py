"""The race against other samplers: `python -m benchmarks.race --help`."""
