"""Fast MCMC for PyTorch that stays right in funnels and tails."""

from torchmc.amortized.neutra import NeuTra
from torchmc.kernels import GHMC, WALNUTS
from torchmc.model.constraints import ordered
from torchmc.model.density import PerformanceWarning
from torchmc.module_posterior import ModulePosterior
from torchmc.result import ConvergenceWarning, Result
from torchmc.sampler import Sampler, sample

__all__ = [
    "GHMC",
    "WALNUTS",
    "ConvergenceWarning",
    "ModulePosterior",
    "NeuTra",
    "PerformanceWarning",
    "Result",
    "Sampler",
    "ordered",
    "sample",
]
