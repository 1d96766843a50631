"""Deterministic motion with unit mass: kinds of momentum, and integrators built on them."""

from torchmc.dynamics.integrators import INTEGRATORS, Integrator
from torchmc.dynamics.momentum import DYNAMICS, Dynamics, Phase

__all__ = ["DYNAMICS", "INTEGRATORS", "Dynamics", "Integrator", "Phase"]
