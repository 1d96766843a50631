"""Exact 5% and 95% points of hierarchical scales, by quadrature."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property

import numpy as np

Tails = tuple[float, float]


class DeferredTails(Mapping[int, Tails]):
    """The tails of consecutive coordinates, found on first use so that no cold clock includes them."""

    def __init__(self, first: int, find: Callable[[], list[Tails]]) -> None:
        self._first = first
        self._find = find

    @cached_property
    def _tails(self) -> dict[int, Tails]:
        return dict(enumerate(self._find(), self._first))

    def __getitem__(self, index: int) -> Tails:
        return self._tails[index]

    def __iter__(self) -> Iterator[int]:
        return iter(self._tails)

    def __len__(self) -> int:
        return len(self._tails)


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


def crossed_scale_tails(y: np.ndarray, mean_scale: float, bound: float) -> list[Tails]:
    """Return the tails of logit(scale / bound) for the rows, columns and noise of a full table.

    Each scale is uniform up to `bound`. With the effects integrated out, the covariance has four
    eigenspaces: interactions, contrasts of rows, contrasts of columns, and the grand mean.
    """
    rows, columns = y.shape
    by_row, by_column = y.mean(axis=1, keepdims=True) - y.mean(), y.mean(axis=0) - y.mean()
    residuals = y - y.mean() - by_row - by_column
    effect_grid = np.linspace(-24, 4, 225)
    grids = [effect_grid, effect_grid, np.log(residuals.std() / bound) + np.linspace(-1, 1.5, 51)]
    logits = np.ix_(*grids)
    row, column, noise = ((bound / (1 + np.exp(-logit))) ** 2 for logit in logits)
    eigenspaces = [
        (noise, (rows - 1) * (columns - 1), (residuals**2).sum()),
        (noise + columns * row, rows - 1, columns * (by_row**2).sum()),
        (noise + rows * column, columns - 1, rows * (by_column**2).sum()),
        (noise + columns * row + rows * column + y.size * mean_scale**2, 1, y.size * y.mean() ** 2),
    ]
    log_likelihood = sum(
        -0.5 * (rank * np.log(variance) + squares / variance) for variance, rank, squares in eigenspaces
    )
    log_prior = sum(-np.logaddexp(0, logit) - np.logaddexp(0, -logit) for logit in logits)
    return _marginal_tails(grids, log_likelihood + log_prior)


def varying_slope_tails(x: np.ndarray, y: np.ndarray, mean_scale: float, concentration: float) -> list[Tails]:
    """Return the tails of the log scales of intercepts and slopes, atanh(correlation) and log noise.

    The groups of `y` [group, row] share `x`, which sums to zero, and each scale is standard half-normal.
    With the lines integrated out, the least-squares lines are bivariate normal, and free of the residuals.
    """
    groups, rows = y.shape
    lines = np.stack([y.mean(axis=1), y @ x / (x @ x)], axis=1)
    squares = ((y - lines[:, :1] - lines[:, 1:] * x) ** 2).sum()
    freedom, mean = groups * (rows - 2), lines.mean(axis=0)
    grids = [
        np.log(lines[:, 0].std()) + np.linspace(-1, 1, 41),
        np.linspace(-16, 1, 137),
        np.linspace(-5, 5, 51),
        0.5 * np.log(squares / freedom) + np.linspace(-0.25, 0.25, 25),
    ]
    log_intercept, log_slope, angle, log_noise = np.ix_(*grids)
    noise = np.exp(2 * log_noise)
    first, second = np.exp(2 * log_intercept) + noise / rows, np.exp(2 * log_slope) + noise / (x @ x)
    cross = np.tanh(angle) * np.exp(log_intercept + log_slope)

    def bivariate(extra_variance: float, count: int, scatter: np.ndarray) -> np.ndarray:
        a, b = first + extra_variance, second + extra_variance
        determinant = a * b - cross**2
        distance = (b * scatter[0, 0] - 2 * cross * scatter[0, 1] + a * scatter[1, 1]) / determinant
        return -0.5 * (count * np.log(determinant) + distance)

    log_likelihood = (
        bivariate(0, groups - 1, (lines - mean).T @ (lines - mean))
        + bivariate(groups * mean_scale**2, 1, groups * np.outer(mean, mean))
        - 0.5 * (freedom * np.log(noise) + squares / noise)
    )
    scales = sum(value - 0.5 * np.exp(2 * value) for value in (log_intercept, log_slope, log_noise))
    return _marginal_tails(grids, log_likelihood + scales - 2 * concentration * np.log(np.cosh(angle)))


def overdispersion_tails(x: np.ndarray, counts: np.ndarray, bound: float) -> list[Tails]:
    """Return the tails of logit(scale / bound), for Poisson counts whose log rates scatter around `x @ b`.

    The priors are flat. Each count's effect is integrated by Gauss-Hermite quadrature, and then so is `b`,
    around the weighted least-squares fit to the log counts.
    """
    from scipy.special import logsumexp

    effects, effect_weights = np.polynomial.hermite_e.hermegauss(61)
    nodes, weights = np.polynomial.hermite_e.hermegauss(5)
    index = np.indices([len(nodes)] * x.shape[1]).reshape(x.shape[1], -1).T
    log_weights = (np.log(weights) + nodes**2 / 2)[index].sum(1)

    def log_marginal(scale: float) -> float:
        weighted = x.T / (scale**2 + 1 / counts)
        covariance = np.linalg.inv(weighted @ x)
        factor = np.linalg.cholesky(covariance)
        coefficients = covariance @ weighted @ np.log(counts) + nodes[index] @ factor.T
        log_rates = (coefficients @ x.T)[..., None] + scale * effects
        rows = logsumexp(counts[:, None] * log_rates - np.exp(log_rates), axis=-1, b=effect_weights)
        return logsumexp(rows.sum(1) + log_weights) + np.log(factor.diagonal()).sum()

    grid = np.linspace(-20, -3, 69)
    log_likelihood = np.array([log_marginal(bound / (1 + math.exp(-logit))) for logit in grid])
    return _marginal_tails([grid], log_likelihood - np.logaddexp(0, grid) - np.logaddexp(0, -grid))


def _marginal_tails(grids: list[np.ndarray], log_density: np.ndarray) -> list[Tails]:
    """Coarse grids integrate a smooth density well, but quantiles need each marginal on a finer one."""
    from scipy.interpolate import CubicSpline
    from scipy.special import logsumexp

    tails = []
    for axis, grid in enumerate(grids):
        marginal = logsumexp(np.moveaxis(log_density, axis, 0).reshape(len(grid), -1), axis=1)
        fine = np.linspace(grid[0], grid[-1], 10_000)
        mass = np.exp(CubicSpline(grid, marginal - marginal.max())(fine))
        if not max(mass[0], mass[-1]) < 1e-5:
            raise ValueError(f"The grid of axis {axis} does not cover the posterior.")
        tails.append(_grid_tails(fine, mass))
    return tails


def _grid_tails(grid: np.ndarray, mass: np.ndarray) -> Tails:
    lower, upper = np.interp([0.05, 0.95], (mass.cumsum() - mass / 2) / mass.sum(), grid)
    return float(lower), float(upper)
