"""Sequential Monte Carlo: find the modes, fit a map to each, and temper from their mixture."""
