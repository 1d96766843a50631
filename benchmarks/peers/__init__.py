"""Other samplers behind one interface. Each module imports its own library, so this one imports none."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from benchmarks.targets import Target

CHAINS = 4


@dataclass(frozen=True)
class Cost:
    """Wall time, and gradient evaluations over all chains."""

    seconds: float
    gradients: int


class Peer(ABC):
    """A sampler for one target. Constructing it does all the compiling."""

    # What a cached build spared the constructor, which the cold figure is charged all the same.
    saved_seconds = 0.0

    @abstractmethod
    def warm_up(self, seed: int) -> Cost:
        """Start new chains and adapt them."""

    def complete(self, warmup: Cost) -> Cost:
        """Add to warmup's cost whatever can only be counted off the clock."""
        return warmup

    @abstractmethod
    def sample(self, draws: int, seconds: float) -> tuple[np.ndarray, Cost]:
        """Draw [chain, draw, dimension] from the end of warmup: about `draws`, or what fits in `seconds`."""


def initial_positions(seed: int, target: Target) -> np.ndarray:
    """Jitter the origin as PyMC does, so that all peers start alike."""
    return np.random.default_rng(seed).uniform(-1, 1, (CHAINS, target.dimension)) * target.start_radius


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
