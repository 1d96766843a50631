"""Gradients to 4,000 effective draws with one part of the sampler swapped for its usual alternative.

Cells are medians over seeds. "over" marks a run that did not converge, or got a known tail wrong, within
the budget.
"""

import contextlib
import itertools
import math
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from unittest.mock import patch

import numpy as np
import torch

import torchmc
from benchmarks import study
from benchmarks.measure import tail_shares
from benchmarks.tails import LEAST_SHARE, MOST_SHARE
from benchmarks.targets import load
from torchmc.adaptation import fisher
from torchmc.kernels import Unadjusted, select
from torchmc_flows import Linear

TARGETS = ("kilpisjarvi", "gauss100", "schools_nc", "schools_c", "radon")
BUDGET = 400_000


def fit_variance(points, discount, previous, **_):
    """The map of the positions' covariance, shrunk towards its diagonal, in place of the Fisher map."""
    rows, weights = points.position.flatten(0, 1), discount.repeat_interleave(points.position.shape[1])
    covariance = torch.cov(rows.T, aweights=weights)
    scale = covariance.diagonal().sqrt().clamp_min(1e-12)
    shrinkage = min(0.5, (rows.shape[1] / len(rows)) ** 2)
    correlation = (covariance / scale / scale[:, None]).lerp(torch.eye(len(scale)).to(rows), shrinkage)
    variances, basis = torch.linalg.eigh(correlation)
    kept = variances.log().abs().argsort(descending=True)[: fisher.columns_for(len(scale))]
    return Linear.of(weights @ rows / weights.sum(), scale, basis[:, kept], variances[kept].sqrt())


@dataclass
class DualAveraging:
    """Nesterov's scheme with Hoffman and Gelman's constants, in place of Adam."""

    updates: int = 0
    miss: float = 0.0
    centre: float = 0.0
    average: float = 0.0

    def update(self, step: float, acceptance: float, goal: float) -> float:
        self.centre = self.centre if self.updates else math.log(step)
        self.updates += 1
        self.miss += (goal - acceptance - self.miss) / (self.updates + 10)
        iterate = self.centre - self.updates**0.5 / 0.05 * self.miss
        self.average += self.updates**-0.75 * (iterate - self.average)
        return math.exp(self.average)


@dataclass(frozen=True)
class Adjusted(Unadjusted):
    """The exploring kernel, with a Metropolis test on each step."""

    uniforms = 1

    def tick(self, state, target, tuning, noise):
        moved, report = super().tick(state, target, tuning, noise)
        accepted = noise.uniform[0] < report.acceptance
        return select(accepted, moved, moved._replace(point=state.point, momentum=-state.momentum)), report


# By name: options, and replacements within torchmc.
VARIANTS = {
    "Default": ({}, {}),
    "Variance adaptation": (
        {},
        {f"warmup.{stage}.fit_linear": fit_variance for stage in ("explore", "trial")},
    ),
    "Adjusted exploration": ({}, {"warmup.explore.Unadjusted": Adjusted}),
    "Dual averaging": ({}, {"warmup.trial.StepAdam": DualAveraging}),
    "Isokinetic momentum": ({"kernel": torchmc.GHMC(dynamics="isokinetic")}, {}),
    "Gaussian momentum": ({"kernel": torchmc.GHMC(dynamics="gaussian")}, {}),
    "No flow": ({"flow": False}, {}),
    "WALNUTS": ({"kernel": torchmc.WALNUTS()}, {}),
    "Plain NUTS": ({"kernel": torchmc.WALNUTS(levels=1)}, {}),
}


def _gradients(job: tuple[str, str, Path, int]) -> float:
    variant, name, posteriordb, seed = job
    target, (options, replacements) = load(name, posteriordb), VARIANTS[variant]
    with contextlib.ExitStack() as stack:
        for place, replacement in replacements.items():
            stack.enter_context(patch(f"torchmc.{place}", replacement))
        result = study.run(target, ess=4000, max_gradients=BUDGET, seed=seed, compile=False, **options)
    shares = np.array(list(tail_shares(target, target.unconstrain(study.arrays(result))).values()))
    right = result.converged and ((shares >= LEAST_SHARE) & (shares <= MOST_SHARE)).all()
    return study.gradients(result) if right else math.inf


def main() -> None:
    parser = study.parser(__doc__, TARGETS)
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    jobs = itertools.product(VARIANTS, given.targets, [given.posteriordb], range(given.seeds))
    counts = study.in_parallel(_gradients, jobs, given.workers)
    study.print_header("Variant", *given.targets)
    for variant in VARIANTS:
        medians = [median(itertools.islice(counts, given.seeds)) for _ in given.targets]
        study.print_row(variant, *(f"{round(m, -2):,.0f}" if m < math.inf else "over" for m in medians))


if __name__ == "__main__":
    main()
