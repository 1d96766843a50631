"""Posteriors that an encoder proposes and a few adjusted steps refine."""
