"""Runs kernels, eagerly or compiled, and gathers what they produce."""
