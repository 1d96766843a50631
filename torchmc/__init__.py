"""Fast MCMC for PyTorch that stays right in funnels and tails."""

from torchmc.amortized.neutra import NeuTra
from torchmc.kernels import (
    GHMC,
    HMC,
    WALNUTS,
    DifferentialEvolution,
    Langevin,
    Mixture,
    RandomWalk,
    SoftAbsHMC,
)
from torchmc.model.constraints import ordered
from torchmc.model.density import PerformanceWarning
from torchmc.module_posterior import ModulePosterior
from torchmc.results.result import ConvergenceWarning, Result
from torchmc.sampler import Sampler, sample
from torchmc.smc.run import sample_smc

__all__ = [
    "GHMC",
    "HMC",
    "WALNUTS",
    "ConvergenceWarning",
    "DifferentialEvolution",
    "Langevin",
    "Mixture",
    "ModulePosterior",
    "NeuTra",
    "PerformanceWarning",
    "RandomWalk",
    "Result",
    "Sampler",
    "SoftAbsHMC",
    "ordered",
    "sample",
    "sample_smc",
]
