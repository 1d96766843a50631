"""Simulation-based calibration of a centred hierarchical model, with default options.

If the sampler is right, a parameter drawn from the prior has a uniform rank among the posterior draws
for data simulated from it. Exits with 1 if a chi-square test rejects that at 0.001.
"""

import sys

import numpy as np
import torch
from scipy.stats import chisquare
from torch import Tensor
from torch.distributions import HalfNormal, LogNormal, Normal, constraints

import torchmc
from benchmarks import study

GROUPS, MEMBERS = 8, 3
RANKED_DRAWS, BINS = 99, 10
NAMES = ("mu", "tau", "sigma")


def log_prob(p: dict[str, Tensor], y: Tensor) -> Tensor:
    priors = (
        Normal(0, 2).log_prob(p["mu"])
        + HalfNormal(1).log_prob(p["tau"])
        + LogNormal(0, 0.5).log_prob(p["sigma"])
    )
    effects = Normal(p["mu"], p["tau"]).log_prob(p["theta"]).sum()
    return priors + effects + Normal(p["theta"][:, None], p["sigma"]).log_prob(y).sum()


def ranks(seed: int) -> tuple[list[int], bool, int]:
    """The ranks of one simulated truth, whether the run converged, and its gradients."""
    rng = np.random.default_rng(seed)
    truth = {"mu": rng.normal(0, 2), "tau": abs(rng.normal()), "sigma": rng.lognormal(0, 0.5)}
    theta = rng.normal(truth["mu"], truth["tau"], (GROUPS, 1))
    y = torch.from_numpy(rng.normal(theta, truth["sigma"], (GROUPS, MEMBERS)))
    init = {"theta": torch.zeros(GROUPS, dtype=torch.float64), "mu": 0.0, "tau": 1.0, "sigma": 1.0}
    scales = dict.fromkeys(["tau", "sigma"], constraints.positive)
    result = torchmc.sample(log_prob, init, constraints=scales, args=(y,), seed=seed, progress=False)
    spaced = np.linspace(0, result.stats["lp"].numel() - 1, RANKED_DRAWS).astype(int)
    below = [int((result.draws[name].flatten()[spaced] < truth[name]).sum()) for name in NAMES]
    return below, result.converged, study.gradients(result)


def uniformity(below: np.ndarray, bins: int = BINS) -> float:
    """The chi-square p-value of one parameter's ranks."""
    return float(chisquare(np.bincount(below * bins // (RANKED_DRAWS + 1), minlength=bins)).pvalue)


def main() -> None:
    parser = study.parser(__doc__)
    parser.add_argument("--datasets", type=int, default=200)
    given = parser.parse_args()
    below, converged, spent = zip(
        *study.in_parallel(ranks, range(given.datasets), given.workers), strict=True
    )
    p_values = [uniformity(column) for column in np.array(below).T]
    study.print_header(
        "Converged", *(f"p for {name}" for name in NAMES), "Median gradients", "Most gradients"
    )
    costs = f"{np.median(spent):,.0f}", f"{max(spent):,}"
    study.print_row(f"{sum(converged)}/{given.datasets}", *(f"{p:.3f}" for p in p_values), *costs)
    sys.exit(min(p_values) <= 0.001)


if __name__ == "__main__":
    main()
