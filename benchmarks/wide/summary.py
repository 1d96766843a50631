"""Summaries of unconstrained draws [chain, draw, dimension], and errors against them in standard errors."""

from dataclasses import dataclass

import numpy as np

from benchmarks.measure import mean_ess
from benchmarks.targets import Target

LEVELS = (0.05, 0.5, 0.95)
STATISTICS = ("mean", "variance", *(f"{level:.0%} point" for level in LEVELS))


@dataclass(frozen=True)
class Summary:
    """Arrays [statistic, coordinate], in the order of `STATISTICS`.

    A quantile's error is that of the share of draws below it, which needs no estimate of the density.
    """

    values: np.ndarray
    errors: np.ndarray


def summarise(draws: np.ndarray) -> Summary:
    quantiles = np.quantile(draws, LEVELS, axis=(0, 1))
    estimates, errors = _estimate(draws, quantiles)
    return Summary(np.concatenate([estimates[:2], quantiles]), errors)


def errors_against(reference: Summary, draws: np.ndarray) -> dict[tuple[str, int], float]:
    """Return the errors by statistic and coordinate, allowing for the reference's own."""
    estimates, errors = _estimate(draws, reference.values[2:])
    expected = reference.values.copy()
    expected[2:] = np.array(LEVELS)[:, None]
    scores = np.abs(estimates - expected) / np.hypot(errors, reference.errors)
    return {(STATISTICS[row], index): float(score) for (row, index), score in np.ndenumerate(scores)}


def tail_errors(target: Target, draws: np.ndarray) -> dict[tuple[str, int], float]:
    """Return the errors of the shares below the target's exact 5% and 95% points."""
    scores = {}
    for index, points in target.tails.items():
        for level, point in zip((0.05, 0.95), points, strict=True):
            share, error = _share_below(draws[..., [index]], point, level)
            scores[f"exact {level:.0%} point", index] = (abs(share - level) / error).item()
    return scores


def _estimate(draws: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    """Return the means, variances and shares below `quantiles`, and then their errors."""
    rows = [
        (series.mean(axis=(0, 1)), series.std(axis=(0, 1)) / np.sqrt(mean_ess(series)))
        for series in (draws, (draws - draws.mean(axis=(0, 1))) ** 2)
    ]
    rows += [_share_below(draws, point, level) for point, level in zip(quantiles, LEVELS, strict=True)]
    return np.array(rows).swapaxes(0, 1)


def _share_below(draws: np.ndarray, point: np.ndarray | float, level: float) -> tuple[np.ndarray, np.ndarray]:
    """The error is that of a right sampler, so that an empty tail does not look certain."""
    below = (draws < point).astype(np.float64)
    ess = np.nan_to_num(mean_ess(below), nan=below[..., 0].size)
    return below.mean(axis=(0, 1)), np.sqrt(level * (1 - level) / ess)
