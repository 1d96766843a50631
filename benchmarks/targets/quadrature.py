"""Exact 5% and 95% points of hierarchical scales, by quadrature."""

import math

import numpy as np

Tails = tuple[float, float]


def normal_scale_mixture_tails(factor: float) -> Tails:
    """Return the tails of b ~ N(0, factor * exp(a)), where a ~ N(0, 1)."""
    log_scales = np.linspace(-8, 8, 321)
    weights = np.exp(-0.5 * log_scales**2)
    points = factor * np.linspace(1, 6, 501)
    above = 0.5 * np.vectorize(math.erfc)(points[:, None] / (math.sqrt(2) * factor * np.exp(log_scales)))
    upper = float(np.interp(0.95, 1 - above @ weights / weights.sum(), points))
    return -upper, upper


def nested_log_scale_tails(
    y: np.ndarray, mean_scale: float, tau_scale: float, noise: float
) -> tuple[Tails, Tails]:
    """Return the tails of the log scales between and within groups, for observations [group, unit].

    With the means integrated out, `y` is normal, and its covariance has three eigenspaces:
    contrasts within groups, contrasts between groups, and the grand mean.
    """
    groups, units = y.shape
    grid = np.linspace(-14, 3, 1701)
    log_between, log_within = grid[:, None], grid[None, :]
    within = np.exp(2 * log_within) + noise**2
    between = within + units * np.exp(2 * log_between)
    group_means = y.mean(axis=1, keepdims=True)
    eigenspaces = [
        (within, groups * (units - 1), ((y - group_means) ** 2).sum()),
        (between, groups - 1, units * ((group_means - y.mean()) ** 2).sum()),
        (between + y.size * mean_scale**2, 1, y.size * y.mean() ** 2),
    ]
    log_posterior = sum(
        -0.5 * (rank * np.log(variance) + squares / variance) for variance, rank, squares in eigenspaces
    )
    for log_tau in (log_between, log_within):
        log_posterior += log_tau - 0.5 * np.exp(2 * log_tau) / tau_scale**2
    mass = np.exp(log_posterior - log_posterior.max())
    return _grid_tails(grid, mass.sum(axis=1)), _grid_tails(grid, mass.sum(axis=0))


def _grid_tails(grid: np.ndarray, mass: np.ndarray) -> Tails:
    lower, upper = np.interp([0.05, 0.95], (mass.cumsum() - mass / 2) / mass.sum(), grid)
    return float(lower), float(upper)
