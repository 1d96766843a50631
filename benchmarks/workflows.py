"""Seconds for the PyTorch workflows, with default options: many observations, steps, and prediction."""

import argparse
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributions import Bernoulli, Normal

import torchmc
from benchmarks import study

DIMENSION, ROWS, LOOPED = 10, 50, 10
QUIET = {"seed": 0, "progress": False}


def _timed(job: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return job(), time.perf_counter() - start


def linear(weights: torch.Tensor, y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return Normal(0, 1).log_prob(weights).sum() + Normal(x @ weights, 1).log_prob(y).sum()


def logistic(weights: torch.Tensor, y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return Normal(0, 1).log_prob(weights).sum() + Bernoulli(logits=x @ weights).log_prob(y).sum()


def _observations(log_prob: Callable[..., torch.Tensor], y: torch.Tensor, x: torch.Tensor) -> None:
    """The loop is timed on a few of the observations, and scaled up."""
    init = torch.zeros(DIMENSION)
    result, together = _timed(lambda: torchmc.sample(log_prob, init, observations=y, args=x, **QUIET))
    _, looped = _timed(lambda: [torchmc.sample(log_prob, init, args=(row, x), **QUIET) for row in y[:LOOPED]])
    looped *= len(y) / LOOPED
    figures = f"{together:.1f}", f"{looped:.0f}", f"{looped / together:.0f}x"
    study.print_row(log_prob.__name__, int(result.observation_converged.sum()), *figures)


def _module(rows: int) -> None:
    network = nn.Sequential(nn.Linear(20, 100), nn.Tanh(), nn.Linear(100, 1))
    x, y = torch.randn(rows, 20), torch.randn(rows, 1)
    posterior = torchmc.ModulePosterior(
        network, lambda output: Normal(output, 1), Normal(0, 1), parameters="2"
    )
    result, sampling = _timed(lambda: posterior.sample(x, y, **QUIET))
    _, predicting = _timed(lambda: posterior.predict(result, x))
    sampler = torchmc.Sampler(posterior, posterior.init, args=(x, y), **QUIET)
    sampler.warmup()
    _, stepping = _timed(lambda: [sampler.step(x, y + 1e-4 * step) for step in range(100)])
    study.print_row(f"{rows:,}", f"{sampling:.2f}", f"{predicting:.2f}", f"{stepping * 10:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--observations", type=int, default=1000)
    count = parser.parse_args().observations
    torch.manual_seed(0)
    x = torch.randn(ROWS, DIMENSION)
    means = torch.randn(count, DIMENSION) @ x.T / 2
    study.print_header("Regression", "Converged", "One call, s", "Loop, s", "Ratio")
    _observations(linear, Normal(means, 1).sample(), x)
    _observations(logistic, Bernoulli(logits=means).sample(), x)
    print()
    study.print_header("Rows", "Sample, s", "Predict, s", "Step, ms")
    for rows in 1000, 10_000:
        _module(rows)


if __name__ == "__main__":
    main()
