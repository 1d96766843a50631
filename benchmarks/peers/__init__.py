"""Other samplers behind one interface. Each module imports its own library, so this one imports none."""

import os
from dataclasses import dataclass
from typing import Protocol

import numpy as np

CHAINS = 4


@dataclass(frozen=True)
class Cost:
    """Wall time, and gradient evaluations over all chains."""

    seconds: float
    gradients: int


class Peer(Protocol):
    """A sampler for one target. Constructing it does all the compiling."""

    def warm_up(self, seed: int) -> Cost:
        """Start new chains and adapt them."""
        ...

    def sample(self, draws: int, seconds: float) -> tuple[np.ndarray, Cost]:
        """Draw [chain, draw, dimension] from the end of warmup: about `draws`, or what fits in `seconds`."""
        ...


def initial_positions(seed: int, dimension: int) -> np.ndarray:
    """Jitter the origin as PyMC does, so that all peers start alike."""
    return np.random.default_rng(seed).uniform(-1, 1, (CHAINS, dimension))


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
