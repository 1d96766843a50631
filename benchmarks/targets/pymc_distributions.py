"""PyMC's distributions, with the names and signatures of torch's."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pymc
import pytensor.tensor as pt

from benchmarks.targets.namespace import Array


class Distribution(NamedTuple):
    log_prob: Callable[[Array], Array]


def _family(family: Any, *positional: str, **keywords: str) -> Callable[..., Distribution]:
    """Take PyMC's names for torch's positional and keyword arguments."""

    def construct(*values: Array, **named: Array) -> Distribution:
        arguments = dict(zip(positional, values, strict=True)) | {keywords[k]: v for k, v in named.items()}
        # PyTensor would give a bare number the narrowest type that holds it.
        variable = family.dist(**{name: _double(value) for name, value in arguments.items()})
        return Distribution(lambda value: pymc.logp(variable, value))

    return construct


def _double(value: Array) -> Array:
    return np.float64(value) if isinstance(value, int | float) else value


Bernoulli = _family(pymc.Bernoulli, probs="p", logits="logit_p")
Beta = _family(pymc.Beta, "alpha", "beta")
Binomial = _family(pymc.Binomial, "n", logits="logit_p")
Dirichlet = _family(pymc.Dirichlet, "a")
Exponential = _family(pymc.Exponential, "lam")
Gamma = _family(pymc.Gamma, "alpha", "beta")
HalfCauchy = _family(pymc.HalfCauchy, "beta")
HalfNormal = _family(pymc.HalfNormal, "sigma")
InverseGamma = _family(pymc.InverseGamma, "alpha", "beta")
Laplace = _family(pymc.Laplace, "mu", "b")
LogNormal = _family(pymc.LogNormal, "mu", "sigma")
MultivariateNormal = _family(pymc.MvNormal, "mu", scale_tril="chol")
Normal = _family(pymc.Normal, "mu", "sigma")
Poisson = _family(pymc.Poisson, "mu")
StudentT = _family(pymc.StudentT, "nu", "mu", "sigma")


def LKJCholesky(size: int, concentration: float) -> Distribution:
    """Up to a constant, on the factor itself, where PyMC's brings a parameterisation of its own."""
    powers = size - 1 - np.arange(size) + 2 * (concentration - 1)
    return Distribution(lambda factor: (powers * pt.log(pt.diagonal(factor))).sum())
