"""Default `sample` on Student-t targets: the mass beyond the 99% point, in Monte Carlo standard errors.

Joint targets are judged by their radius, and independent ones by their coordinates, pooled. Each has
its own random centre and scales, and joint ones a random correlation.
"""

import itertools
import time
from statistics import median

import torch
from scipy import stats

import torchmc
from benchmarks import study
from torchmc.diagnostics.mixing import standard_error

FREEDOMS, SIZES, KINDS = (1, 1.5, 3), (1, 10, 100), ("joint", "independent")


def student_run(
    kind: str, freedom: float, size: int, seed: int, dtype: torch.dtype = torch.float64
) -> tuple[torchmc.Result, float]:
    """The result, and its error in the mass beyond the 99% point."""
    noise = torch.randn(size + 2, size, generator=torch.Generator().manual_seed(seed), dtype=dtype)
    centre, scale = 3 * noise[0], noise[1].exp()
    shear = torch.eye(size, dtype=dtype) + (kind == "joint") * noise[2:].tril(-1) / size**0.5

    def squares(x: torch.Tensor) -> torch.Tensor:
        each = ((x - centre) / scale @ shear).square()
        return each.sum(-1, keepdim=True) if kind == "joint" else each

    shared = size if kind == "joint" else 1
    result = torchmc.sample(
        lambda x: -(freedom + shared) / 2 * torch.log1p(squares(x) / freedom).sum(),
        torch.zeros(size, dtype=dtype),
        seed=seed,
        progress=False,
    )
    beyond = (squares(result.draws) > shared * stats.f.ppf(0.99, shared, freedom)).double().mean(-1)
    # A sample that is short of rare draws also understates their variance, which is known.
    error = standard_error(beyond[None]) * (0.01 / beyond.mean()).sqrt()
    return result, float((beyond.mean() - 0.01) / error)


def _figures(job: tuple[str, float, int, int, torch.dtype]) -> tuple[bool, float, int, float]:
    start = time.perf_counter()
    result, error = student_run(*job)
    return result.converged, abs(error), study.gradients(result), time.perf_counter() - start


def main() -> None:
    parser = study.parser(__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float64")
    given = parser.parse_args()
    jobs = itertools.product(KINDS, FREEDOMS, SIZES, range(given.seeds), [getattr(torch, given.dtype)])
    runs = study.in_parallel(_figures, jobs, given.workers)
    study.print_header("Kind", "Freedom", "Size", "Converged", "Largest error", "Gradients", "Seconds")
    for cell in itertools.product(KINDS, FREEDOMS, SIZES):
        converged, errors, gradients, seconds = zip(*itertools.islice(runs, given.seeds), strict=True)
        figures = f"{max(errors):.1f}", f"{round(median(gradients), -2):,.0f}", f"{median(seconds):.1f}"
        study.print_row(*cell, sum(converged), *figures)


if __name__ == "__main__":
    main()
