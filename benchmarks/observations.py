"""`observations=` against a loop over `sample`, with default options."""

import argparse
from collections.abc import Callable

import torch
from torch.distributions import Bernoulli, Normal

import torchmc
from benchmarks import study
from benchmarks.entry_points import QUIET, timed

DIMENSION, ROWS, LOOPED = 10, 50, 10


def linear(weights: torch.Tensor, y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return Normal(0, 1).log_prob(weights).sum() + Normal(x @ weights, 1).log_prob(y).sum()


def logistic(weights: torch.Tensor, y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return Normal(0, 1).log_prob(weights).sum() + Bernoulli(logits=x @ weights).log_prob(y).sum()


def _observations(log_prob: Callable[..., torch.Tensor], y: torch.Tensor, x: torch.Tensor) -> None:
    """The loop is timed on a few of the observations, and scaled up."""
    init = torch.zeros(DIMENSION)
    result, together = timed(lambda: torchmc.sample(log_prob, init, observations=y, args=x, **QUIET))
    _, looped = timed(lambda: [torchmc.sample(log_prob, init, args=(row, x), **QUIET) for row in y[:LOOPED]])
    looped *= len(y) / LOOPED
    figures = f"{together:.1f}", f"{looped:.0f}", f"{looped / together:.0f}x"
    study.print_row(log_prob.__name__, int(result.observation_converged.sum()), *figures)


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


if __name__ == "__main__":
    main()
