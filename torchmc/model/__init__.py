"""Turns what the user passes into one flat, batched density on unconstrained space."""
