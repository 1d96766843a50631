"""Markov kernels as state machines over a batch of chains, and the parts for writing your own."""

from torchmc.kernels.base import Kernel, Noise, Report, Tuning, select
from torchmc.kernels.ghmc import GHMC
from torchmc.kernels.hmc import HMC, SoftAbsHMC
from torchmc.kernels.langevin import Langevin
from torchmc.kernels.metropolis import DifferentialEvolution, Metropolis, RandomWalk, Resting
from torchmc.kernels.mixture import Mixture
from torchmc.kernels.unadjusted import Unadjusted
from torchmc.kernels.walnuts import WALNUTS

__all__ = [
    "GHMC",
    "HMC",
    "WALNUTS",
    "DifferentialEvolution",
    "Kernel",
    "Langevin",
    "Metropolis",
    "Mixture",
    "Noise",
    "RandomWalk",
    "Report",
    "Resting",
    "SoftAbsHMC",
    "Tuning",
    "Unadjusted",
    "select",
]
