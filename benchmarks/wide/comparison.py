"""Holds a run's draws to the target's reference answers."""

from statistics import NormalDist
from typing import Any

import numpy as np

from benchmarks.measure import tail_shares
from benchmarks.targets import Target
from benchmarks.wide.references import without_stan
from benchmarks.wide.store import Reference
from benchmarks.wide.summary import errors_against, tail_errors

# The chance that the largest of a right run's errors exceeds its limit, were they normal.
FALSE_ALARM = 1e-4


def compare(name: str, target: Target, draws: np.ndarray) -> dict[str, Any]:
    """Return the largest error of `target.comparable` draws and its limit, or nothing without a reference."""
    reference = Reference.load(name) or without_stan(target)
    errors = tail_errors(target, draws)
    if reference and reference.summary:
        errors |= errors_against(reference.summary, draws)
    if not errors:
        return {}
    statistic, index = worst = list(errors)[np.argmax(list(errors.values()))]
    return {
        "error": errors[worst],
        "limit": NormalDist().inv_cdf(1 - FALSE_ALARM / (2 * len(errors))),
        "worst": f"{statistic} of {target.coordinate_names()[index]}",
        "tail_shares": [share for pair in tail_shares(target, draws).values() for share in pair],
    }


def agrees(comparison: dict[str, Any]) -> bool:
    return "error" not in comparison or comparison["error"] <= comparison["limit"]
