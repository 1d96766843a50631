"""Fast MCMC for PyTorch that stays right in funnels and tails."""

from torchmc.kernels import GHMC, WALNUTS
from torchmc.model.constraints import ordered
from torchmc.model.density import PerformanceWarning
from torchmc.result import ConvergenceWarning, Result
from torchmc.sampler import Sampler, sample

__all__ = [
    "GHMC",
    "WALNUTS",
    "ConvergenceWarning",
    "PerformanceWarning",
    "Result",
    "Sampler",
    "ordered",
    "sample",
]
