"""Compare means and variances with posteriordb's reference draws, and count the gradients spent.

Exits with 1 if a run is not converged, or misses a moment by more than 4 standard errors.
"""

import itertools
import sys
from pathlib import Path
from typing import Any, NamedTuple

import arviz
import numpy as np
import torch

from benchmarks import study
from benchmarks.measure import effective_draws, largest_rhat
from benchmarks.targets import STARRED, load

LIMIT = 4.0
# Its kernel matrix has a jitter of 1e-10, and no Cholesky factor in single precision.
NEEDS_FLOAT64 = {"gp_pois"}


class Outcome(NamedTuple):
    converged: bool
    error: float
    rhat: float
    ess: float
    gradients: int


def moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and variance of draws [chain, draw], and their standard errors."""
    series = values, (values - values.mean()) ** 2
    return np.array([s.mean() for s in series]), np.array(
        [arviz.mcse(s, method="mean").item() for s in series]
    )


def _compare(job: tuple[str, Path, str, dict[str, Any]]) -> Outcome:
    name, posteriordb, dtype, options = job
    target = load(name, posteriordb)
    result = study.run(target, getattr(torch, dtype), **options)
    draws, errors = study.arrays(result), []
    if name in STARRED:
        reference = target.reference()
        for key, values in target.reported(draws).items():
            (ours, our_error), (theirs, their_error) = moments(values), moments(reference[key])
            errors.append(np.abs(ours - theirs) / np.hypot(our_error, their_error))
    free = target.unconstrain(draws)
    error = float(np.max(errors)) if errors else np.nan
    return Outcome(
        result.converged, error, largest_rhat(free), effective_draws(free), study.gradients(result)
    )


def main() -> None:
    parser = study.parser(__doc__, [*STARRED, "gauss100"])
    parser.add_argument("--dtypes", nargs="+", default=["float64", "float32"], choices=["float64", "float32"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--ess", type=int)
    study.add_routes(parser)
    given = parser.parse_args()
    options = {"ess": given.ess, "route": given.route}
    rows = [(n, d) for n in given.targets for d in given.dtypes if d == "float64" or n not in NEEDS_FLOAT64]
    jobs = [(n, given.posteriordb, d, options | {"seed": s}) for n, d in rows for s in range(given.seeds)]
    outcomes, passed = study.in_parallel(_compare, jobs, given.workers), True
    study.print_header(
        "Target",
        "Dtype",
        "Converged",
        "Largest error (s.e.)",
        "Largest R-hat",
        "Least ESS",
        "Median gradients",
    )
    for name, dtype in rows:
        converged, error, rhat, ess, spent = np.array(list(itertools.islice(outcomes, given.seeds))).T
        passed &= converged.all() and not (error > LIMIT).any()
        largest = f"{error.max():.1f}" if name in STARRED else "no reference"
        figures = largest, f"{rhat.max():.4f}", f"{ess.min():,.0f}", f"{np.median(spent):,.0f}"
        study.print_row(name, dtype, f"{converged.sum():.0f}/{given.seeds}", *figures)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
