"""Many independent posteriors in one call."""
