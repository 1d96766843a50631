"""Estimators that turn draws, scores and energy errors into tuning. Kernels know nothing of them."""
