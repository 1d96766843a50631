"""Seconds for every public call, with default options, on a small input and on one ten times as large."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributions import HalfNormal, Normal, Poisson, constraints

import torchmc
from benchmarks import study

QUIET = {"seed": 0, "progress": False}
STEPS = 50

Timings = Iterator[tuple[str, float]]


def timed(job: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return job(), time.perf_counter() - start


def _hierarchy(scale: int) -> Timings:
    counts = Poisson(Normal(1, 0.5).sample((20 * scale, 1)).exp().expand(-1, 6)).sample()

    def log_prob(p: dict[str, torch.Tensor]) -> torch.Tensor:
        priors = Normal(0, 3).log_prob(p["mean"]) + HalfNormal(1).log_prob(p["spread"])
        groups = Normal(p["mean"], p["spread"]).log_prob(p["effect"]).sum()
        return priors + groups + Poisson(p["effect"].exp()[:, None]).log_prob(counts).sum()

    init = {"mean": 0.0, "spread": 1.0, "effect": torch.zeros(len(counts))}
    result, seconds = timed(
        lambda: torchmc.sample(log_prob, init, constraints={"spread": constraints.positive}, **QUIET)
    )
    yield "`sample`, a hierarchy of 20 groups", seconds
    yield "`summary` of that", timed(result.summary)[1]
    yield "`to_arviz`, once imported", timed(result.to_arviz)[1]
    with tempfile.TemporaryDirectory() as folder:
        yield "`save`", timed(lambda: result.save(Path(folder, "result.pt")))[1]
        yield "`load`", timed(lambda: torchmc.Result.load(Path(folder, "result.pt")))[1]


def _module(scale: int) -> Timings:
    network = nn.Sequential(nn.Linear(20, 100), nn.Tanh(), nn.Linear(100, 1))
    x, y = torch.randn(1000 * scale, 20), torch.randn(1000 * scale, 1)
    posterior = torchmc.ModulePosterior(
        network, lambda output: Normal(output, 1), Normal(0, 1), parameters="2"
    )
    result, seconds = timed(lambda: posterior.sample(x, y, **QUIET))
    yield "A last layer of 101 weights, on 1,000 rows", seconds
    yield "`predict` for those rows", timed(lambda: posterior.predict(result, x))[1]
    sampler = torchmc.Sampler(posterior, posterior.init, args=(x, y), **QUIET)
    sampler.warmup()
    stepping = timed(lambda: [sampler.step(x, y + 1e-4 * step) for step in range(STEPS)])[1]
    yield "`Sampler.step` there, with new targets", stepping / STEPS


def _others(scale: int) -> Timings:
    def located(x: torch.Tensor, row: torch.Tensor) -> torch.Tensor:
        return Normal(0, 3).log_prob(x).sum() + Normal(x, 1).log_prob(row).sum()

    def mirrored(x: torch.Tensor) -> torch.Tensor:
        return Normal(25, 1).log_prob(x[0] ** 2) + Normal(x[:-1], 1).log_prob(x[1:]).sum()

    rows, start = torch.randn(100 * scale, 5, 3), Normal(torch.zeros(5 * scale), 10)
    surveying = timed(lambda: torchmc.sample(located, torch.zeros(3), observations=rows, **QUIET))[1]
    yield "`observations=`, 100 rows", surveying
    yield (
        "`sample_smc`, two modes in 5 dimensions",
        timed(lambda: torchmc.sample_smc(mirrored, start, **QUIET))[1],
    )


def _importing(statement: str) -> float:
    return min(timed(lambda: subprocess.run([sys.executable, "-c", statement]))[1] for _ in range(3))


def main() -> None:
    torch.manual_seed(0)
    study.print_header("Call", "Small, s", "Tenfold, s")
    study.print_row(
        "`import`, beyond torch's own", f"{_importing('import torchmc') - _importing('import torch'):.2g}", ""
    )
    for calls in _hierarchy, _module, _others:
        list(calls(1))  # Pays for imports.
        for (name, small), (_, large) in zip(list(calls(1)), list(calls(10)), strict=True):
            study.print_row(name, f"{small:.2g}", f"{large:.2g}")


if __name__ == "__main__":
    main()
