"""The tail study: is the mass beyond each log scale's exact 5% and 95% points right, seed after seed?

`--trap` runs a two-layer IAF fitted by the evidence lower bound under fixed-step generalized HMC, in
place of the defaults. Exits with 1 if a run is converged and wrong, or if over 5% are not right.
"""

import itertools
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import torchmc
from benchmarks import study
from benchmarks.measure import effective_draws, largest_rhat, tail_shares
from benchmarks.targets import load

TARGETS = ("schools_c", "funnel", "funnel100", "two_level", "nested", "banana")
LEAST_SHARE, MOST_SHARE = 0.03, 0.075


class Outcome(NamedTuple):
    converged: bool
    least: float
    most: float
    gradients: int
    looks_mixed: bool


def _trap(dimension: int, seed: int) -> dict[str, Any]:
    import zuko

    torch.manual_seed(seed)
    flow = zuko.flows.MAF(dimension, transforms=2, hidden_features=(32,), activation=torch.nn.ELU)
    return {"flow": flow, "kernel": torchmc.GHMC(dynamics="isokinetic", levels=1), "draws": 1000}


def _run(job: tuple[str, Path, int, bool, str, str]) -> Outcome:
    name, posteriordb, seed, trap, dtype, route = job
    target = load(name, posteriordb)
    options = _trap(target.dimension, seed) if trap else {"ess": 4000}
    result = study.run(target, getattr(torch, dtype), route, seed=seed, **options)
    free = target.unconstrain(study.arrays(result))
    shares = np.array(list(tail_shares(target, free).values()))
    looks_mixed = largest_rhat(free) < 1.01 and effective_draws(free) > 1000
    return Outcome(result.converged, shares.min(), shares.max(), study.gradients(result), looks_mixed)


def main() -> None:
    parser = study.parser(__doc__, TARGETS)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--dtype", default="float64", choices=["float64", "float32"])
    parser.add_argument("--trap", action="store_true")
    study.add_routes(parser)
    given = parser.parse_args()
    seeds = range(given.seeds)
    jobs = [
        (n, given.posteriordb, seed, given.trap, given.dtype, given.route)
        for n in given.targets
        for seed in seeds
    ]
    outcomes, passed = study.in_parallel(_run, jobs, given.workers), True
    study.print_header(
        "Target",
        "Converged and right",
        "Converged and wrong",
        "Wrong with good R-hat and ESS",
        "Tail shares",
        "Median gradients",
        "Most gradients",
    )
    for name in given.targets:
        converged, least, most, spent, looks_mixed = np.array(list(itertools.islice(outcomes, given.seeds))).T
        right = (least >= LEAST_SHARE) & (most <= MOST_SHARE)
        good, bad, deceptive = (
            int(flags.sum()) for flags in (converged * right, converged * ~right, looks_mixed * ~right)
        )
        passed &= not bad and good >= 0.95 * given.seeds
        shares, costs = (
            f"{least.min():.1%} to {most.max():.1%}",
            (f"{np.median(spent):,.0f}", f"{spent.max():,.0f}"),
        )
        study.print_row(name, f"{good}/{given.seeds}", bad, deceptive, shares, *costs)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
