"""`sample_smc` on three unequal modes, normal or Student-t, as dimension and the ratio of widths grow.

The modes are ten of the widest one's standard deviations apart. They lie around the start's centre in a
random plane, or are `scattered` in independent random directions. An `opaque` density hides its
components by not using `logsumexp`. A run is right if it converged, with
every weight within 0.05 and the log evidence within 0.3.
"""

import itertools
import math
import time
from statistics import median

import torch
from torch.distributions import Normal

import torchmc
from benchmarks import study

SIZES = 2, 8, 16, 32, 100
# Degrees of freedom, widest over narrowest, whether scattered, and whether opaque.
KINDS = (
    (math.inf, 4, True, False),
    (1, 4, True, False),
    (math.inf, 4, False, True),
    (math.inf, 1.5, True, True),
    (math.inf, 3, True, True),
    (3, 3, True, True),
)


class ThreeModes:
    """The narrowest mode is the heaviest."""

    def __init__(self, size: int, freedom: float, widest: float, seed: int, scattered: bool = False) -> None:
        noise = torch.randn(size, 3, generator=torch.Generator().manual_seed(seed))
        angles = torch.arange(3) * 2 * math.pi / 3
        plane = torch.stack([angles.cos(), angles.sin()], 1) @ torch.linalg.qr(noise[:, :2]).Q.T
        means = noise.T if scattered else plane
        self.means, self.freedom = means * 10 * widest / torch.pdist(means).min(), freedom
        self.widths, self.weights = widest ** torch.linspace(0, 1, 3), torch.tensor([0.5, 0.3, 0.2])
        self.start = Normal(torch.zeros(size), self.means.norm(dim=1).max())

    def terms(self, x: torch.Tensor) -> torch.Tensor:
        size, n = x.shape[-1], self.freedom
        squares = ((x[..., None, :] - self.means) / self.widths[:, None]).square().sum(-1)
        if n == math.inf:
            shapes = -(squares + size * math.log(2 * math.pi)) / 2
        else:
            constant = math.lgamma((n + size) / 2) - math.lgamma(n / 2) - size / 2 * math.log(n * math.pi)
            shapes = constant - (n + size) / 2 * torch.log1p(squares / n)
        return self.weights.log() - size * self.widths.log() + shapes

    def log_prob(self, x: torch.Tensor) -> torch.Tensor:
        return self.terms(x).logsumexp(-1)

    def opaque_log_prob(self, x: torch.Tensor) -> torch.Tensor:
        terms = self.terms(x)
        return terms.max() + (terms - terms.max()).exp().sum().log()

    def shares(self, x: torch.Tensor) -> torch.Tensor:
        return self.terms(x).softmax(-1)


def _figures(job: tuple[tuple[float, float, bool, bool], int, int]) -> tuple[bool, float]:
    (freedom, widest, scattered, opaque), size, seed = job
    target, start = ThreeModes(size, freedom, widest, seed, scattered), time.perf_counter()
    log_prob = target.opaque_log_prob if opaque else target.log_prob
    result = torchmc.sample_smc(log_prob, target.start, seed=seed, progress=False)
    miss = (target.shares(result.draws).mean((0, 1)) - target.weights).abs().max()
    return result.converged and bool(miss < 0.05) and abs(
        result.log_evidence
    ) < 0.3, time.perf_counter() - start


def main() -> None:
    parser = study.parser(__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    given = parser.parse_args()
    runs = study.in_parallel(_figures, itertools.product(KINDS, SIZES, range(given.seeds)), given.workers)
    study.print_header("Freedom", "Widths", "Layout", "Opaque", *(f"d = {size}" for size in SIZES))
    for freedom, widest, scattered, opaque in KINDS:
        cells = (zip(*itertools.islice(runs, given.seeds), strict=True) for _ in SIZES)
        figures = [f"{sum(right)} ({median(seconds):.1f} s)" for right, seconds in cells]
        study.print_row(freedom, f"1 to {widest}", "scattered" if scattered else "plane", opaque, *figures)


if __name__ == "__main__":
    main()
