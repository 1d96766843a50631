"""Markov kernels as state machines that take one batched gradient a tick."""

from torchmc.kernels.base import Kernel, Noise, Report, Tuning, select
from torchmc.kernels.ghmc import GHMC
from torchmc.kernels.unadjusted import Unadjusted
from torchmc.kernels.walnuts import WALNUTS

__all__ = ["GHMC", "WALNUTS", "Kernel", "Noise", "Report", "Tuning", "Unadjusted", "select"]
