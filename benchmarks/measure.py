"""Measures of a run, from its unconstrained draws [chain, draw, dimension]."""

import arviz
import numpy as np
import xarray

from benchmarks.targets import Target


def effective_draws(unconstrained: np.ndarray) -> float:
    """Return the least bulk ESS over every coordinate and its centred square."""
    squares = (unconstrained - unconstrained.mean(axis=(0, 1))) ** 2
    sizes = [arviz.ess(_dataset(values), method="bulk")["x"].values for values in (unconstrained, squares)]
    return float(np.min(sizes))


def mean_ess(series: np.ndarray) -> np.ndarray:
    """Return the ESS of each coordinate's mean."""
    return arviz.ess(_dataset(series), method="mean")["x"].values


def largest_rhat(unconstrained: np.ndarray) -> float:
    """Return the largest rank-normalised split R-hat over the coordinates."""
    return float(np.max(arviz.rhat(_dataset(unconstrained))["x"].values))


def tail_shares(target: Target, unconstrained: np.ndarray) -> dict[int, tuple[float, float]]:
    """Return the shares of draws below the exact 5% point and above the exact 95% point, by index."""
    return {
        index: (
            float(np.mean(unconstrained[..., index] < lower)),
            float(np.mean(unconstrained[..., index] > upper)),
        )
        for index, (lower, upper) in target.tails.items()
    }


def _dataset(values: np.ndarray) -> xarray.Dataset:
    return xarray.Dataset({"x": (("chain", "draw", "coordinate"), values)})
