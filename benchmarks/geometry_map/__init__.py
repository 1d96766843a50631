"""Which sampler suits which geometry, by the MC-FiT method of Kohrs (2025)."""
