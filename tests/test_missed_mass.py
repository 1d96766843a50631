"""Mass that lies near, and that no chain finds, must not pass as converged."""

import math

import pytest
import torch
from torch.distributions import Normal

import torchmc
from tests.checks import sample, standard_normal


def spike(x):
    parts = (
        Normal(0, width).log_prob(x).sum() + math.log(weight) for width, weight in [(0.1, 0.9), (1, 0.1)]
    )
    return torch.logaddexp(*parts)


def neighbour(distance, width=1.0):
    """Two modes of equal mass, written so that nothing shows it to be a mixture."""

    def log_prob(x):
        first = standard_normal(x).double()
        second = standard_normal((x - distance / len(x) ** 0.5) / width).double() - len(x) * math.log(width)
        return first + torch.nn.functional.softplus(second - first)

    return log_prob


def loadings(p):
    return (
        standard_normal((p["a"] * p["b"] - 36) * 2)
        + standard_normal(p["a"] - p["b"])
        + standard_normal(p["c"] - 9)
    )


MISSED = {
    "spike at init": (spike, torch.zeros(10)),
    "spike off init": (spike, torch.ones(10)),
    "twelve deviations away": (neighbour(12), torch.zeros(3)),
    "far, in many dimensions": (neighbour(60), torch.zeros(200)),
    "wider": (neighbour(40, 3), torch.zeros(5)),
    "mirror": (lambda x: standard_normal((x.square() - 64) / 2), 8.0),
    "mirror of some variables": (loadings, {"a": 6.0, "b": 6.0, "c": 0.0}),
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", MISSED)
def test_missed_mass_is_reported(name, seed):
    with pytest.warns(torchmc.ConvergenceWarning, match=r"missed at least \d+% of the mass"):
        assert not sample(*MISSED[name], seed=seed).converged


@pytest.mark.filterwarnings("ignore::torchmc.ConvergenceWarning")
@pytest.mark.parametrize("seed", range(4))
def test_a_mode_five_deviations_away_is_weighed_or_reported(seed):
    result = sample(neighbour(5), torch.full((10,), -1.0), seed=seed, max_gradients=200_000)
    assert not result.converged or abs((result.draws.sum(-1) > 2.5 * 10**0.5).float().mean() - 0.5) < 0.07


def test_the_warning_says_where():
    with pytest.warns(torchmc.ConvergenceWarning, match=r"another mode, with x near -8"):
        sample(*MISSED["mirror"])


def test_a_row_with_a_mirror_image_is_marked():
    def log_prob(x, pull):
        return standard_normal((x.square() - 64) / 2) + pull * x

    with pytest.warns(torchmc.ConvergenceWarning, match="Observation 1: The chains have missed"):
        result = sample(log_prob, 8.0, observations=torch.tensor([2.0, 0.0, 3.0]))
    assert result.observation_converged.tolist() == [True, False, True]


def test_a_mode_of_no_weight_raises_no_alarm():
    assert sample(lambda x: standard_normal((x.square() - 64) / 2) + x / 2, 8.0).converged


def test_a_density_that_raises_far_out_is_still_sampled():
    def log_prob(x):
        if x.abs().max() > 20:
            raise OverflowError
        return -x.square().sum(1) / 2

    assert sample(log_prob, torch.zeros(2), batched=True).converged
