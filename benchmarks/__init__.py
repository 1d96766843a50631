"""Benchmarks of torchmc; run each as a module from the root of a checkout."""
