"""Gradients for each effective draw of the locally preconditioned kernels, their plain kin and the default.

All but the default run under a linear map alone, for the same budget, and warmup is not counted. Cells are
medians over seeds. A cell is "wrong" if most runs put under 3% or over 7.5% of the first coordinate below its
exact 5% point, or have under 100 effective draws.
"""

import itertools
import math
from statistics import median

import torch
from scipy import stats

import torchmc
from benchmarks import study
from benchmarks.measure import effective_draws
from benchmarks.tails import LEAST_SHARE, MOST_SHARE
from torchmc import HMC, Langevin, SoftAbsHMC

CHAINS, WARMUP, BUDGET = 64, 600, 3000  # Gradients a chain.
KERNELS = {
    "HMC": HMC(),
    "SoftAbsHMC": SoftAbsHMC(),
    "Langevin, constant": Langevin(),
    "Langevin, tempering": Langevin("tempering"),
    "Langevin, student": Langevin("student"),
    "Default": None,
}


def _student(freedom: float, size: int) -> tuple:
    return (
        lambda x: -(freedom + size) / 2 * torch.log1p(x.square().sum() / freedom),
        size,
        stats.t.ppf(0.05, freedom),
    )


def _funnel(spread: float) -> tuple:
    def log_prob(x: torch.Tensor) -> torch.Tensor:
        return -((x[0] / spread) ** 2 + x[0] + x[1] ** 2 * (-x[0]).exp()) / 2

    return log_prob, 2, spread * stats.norm.ppf(0.05)


TARGETS = {
    "Normal, d = 10": (lambda x: -x.square().sum() / 2, 10, stats.norm.ppf(0.05)),
    "t3, d = 2": _student(3, 2),
    "t3, d = 10": _student(3, 10),
    "Cauchy, d = 2": _student(1, 2),
    "Mild funnel, d = 2": _funnel(1.0),
    "Neal's funnel, d = 2": _funnel(3.0),
}


def _cost(job: tuple[str, str, int]) -> float:
    kernel, (log_prob, size, low) = KERNELS[job[0]], TARGETS[job[1]]
    options: dict = {"ess": 4000}
    if kernel:
        each = kernel.gradients(size)
        options = {
            "kernel": kernel,
            "flow": False,
            "tune": max(250, WARMUP // each),
            "draws": BUDGET // each,
            "thin": 1,
        }
    init = torch.zeros(size, dtype=torch.float64)
    result = torchmc.sample(
        log_prob, init, chains=CHAINS, seed=job[2], compile=False, progress=False, **options
    )
    effective, share = (
        effective_draws(result.draws.numpy()),
        float((result.draws[..., 0] < low).double().mean()),
    )
    right = effective >= 100 and LEAST_SHARE <= share <= MOST_SHARE
    return result.gradient_evaluations["sampling"] / effective if right else math.inf


def main() -> None:
    parser = study.parser(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    costs = study.in_parallel(_cost, itertools.product(KERNELS, TARGETS, range(given.seeds)), given.workers)
    study.print_header("Kernel", *TARGETS)
    for name in KERNELS:
        medians = [median(itertools.islice(costs, given.seeds)) for _ in TARGETS]
        study.print_row(name, *(f"{float(f'{m:.2g}'):,g}" if m < math.inf else "wrong" for m in medians))


if __name__ == "__main__":
    main()
