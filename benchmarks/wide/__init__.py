"""The wide set without peers, judged against reference answers: `python -m benchmarks.wide --help`."""
