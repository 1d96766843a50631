"""Models and options that cannot be sampled get an error that names the cause."""

import math
import random

import numpy as np
import pytest
import torch
from torch import distributions as dist
from torch import nn
from torch.distributions import constraints

from tests.checks import assert_moments, sample, standard_normal


def _huge_counts(x):
    counts = torch.full((20,), 1e6, dtype=x.dtype)
    return dist.Poisson((x + counts.log()).exp()).log_prob(counts).sum()


@pytest.mark.parametrize(
    ("log_prob", "mean", "variance"),
    [
        (lambda x: standard_normal(x) - 3e7, 0, 1),
        (_huge_counts, 0, 1 / 2e7),
        (lambda x: standard_normal((x - 4096) * 1e4), 4096, 1e-8),
    ],
    ids=["large", "cancelling terms", "narrow and far out"],
)
def test_what_float32_cannot_resolve_is_refused_and_right_in_float64(log_prob, mean, variance):
    with pytest.raises(ValueError, match="float64"):
        sample(log_prob, torch.tensor(float(mean)))
    assert_moments(sample(log_prob, torch.tensor(mean).double()).draws, mean, variance)


def test_a_large_density_that_float32_can_resolve_is_right():
    assert_moments(sample(lambda x: standard_normal(x) - 5e5, torch.zeros(4)).draws, 0, 1)


@pytest.mark.parametrize(
    ("log_prob", "options", "message"),
    [
        (lambda p: p["a"], {"constraints": {"c": constraints.positive}}, r"names \['c'\]"),
        (lambda p: p["a"], {"constraints": {"a": constraints.positive}}, "'a' is outside"),
        (lambda p: p["a"], {"constraints": {"b": constraints.boolean}}, "'b' is discrete"),
        (lambda p: p["a"], {"constraints": {"b": "positive"}}, "'b' must come from torch"),
        (lambda p: -p["b"].square(), {}, r"shape \(2,\).*scalar"),
        (lambda p: 1.0, {}, "must return a tensor"),
        (lambda p: -(p["a"] ** 2) - p["b"].detach().square().sum(), {}, "'b' but has no gradient"),
        (lambda p: -(p["a"] ** 2) + torch.rand(()), {}, "random"),
        (
            lambda p: -(p["b"] - p["b"].mean(0)).square().sum(1) - p["a"] ** 2,
            {"batched": True},
            "mixes chains",
        ),
        (lambda p: (p["a"] - 5).log() + p["b"].sum(), {}, "No finite start.*nan"),
        (lambda p: (p["a"] - p["a"].detach()).sqrt() + p["b"].sum(), {}, "not finite for 'a'"),
        (lambda p: p["a"], {"kernel": "walnut"}, "Did you mean 'walnuts'"),
        (lambda p: p["a"], {"flow": "yes"}, "flow must be"),
        (lambda p: p["a"], {"chains": 0}, "chains must be"),
        (lambda p: p["a"], {"ess": 10.5}, "ess must be"),
        (lambda p: p["a"], {"draws": "100"}, "draws must be"),
    ],
)
def test_bad_input_is_named(log_prob, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sample(log_prob, {"a": torch.tensor(-1.0), "b": torch.ones(2)}, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": ["c"]}, r"keep names \['c'\]"),
        ({"thin": 0}, "thin must be"),
        ({"thin": 1e12}, "thin=1,000,000,000,000 asks for"),
        ({"tune": 1e12}, "tune=1,000,000,000,000 asks for"),
        ({"chunk_size": 0.5}, "chunk_size must be"),
        ({"store_on": "disk"}, "store_on must be"),
        ({"checkpoint": "."}, "checkpoint must be"),
        ({"checkpoint_every": "1m"}, "checkpoint_every must be"),
        ({"with_gradient": True}, r"must return \(value, gradient\)"),
        ({"starts": {"a": torch.ones(4)}}, "starts must give every variable"),
        ({"starts": {"a": torch.ones(4), "b": torch.ones(2)}}, r"starts for 'b' has shape \(2,\).*\(4, 2\)"),
        ({"starts": [{"a": -1, "b": [0, 0]}]}, "starts for 'a' is outside"),
        ({"starts": [{"a": 1, "b": [0, 0]}], "chains": 4}, "chains is 4, but starts holds 1"),
        ({"starts": [{"a": 1, "b": [0, 0]}, {"a": 1, "b": [0, 1e30]}]}, "chain 1 is not finite.*'b'"),
        ({"draws": 10**12}, r"draws=1,000,000,000,000 .* GB .*keep="),
        ({"ess": 10**14}, r"ess=.* GB"),
        ({"chains": 10**12}, r"chains=.* GB .*fewer chains"),
    ],
)
def test_bad_options_are_named(options, message):
    def log_prob(p):
        return standard_normal(p["b"]) - p["a"]

    with pytest.raises((ValueError, TypeError), match=message):
        sample(log_prob, {"a": 1, "b": [0, 0]}, constraints={"a": constraints.positive}, **options)


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm1d(2)])
def test_a_module_in_training_mode_is_refused_and_left_as_it_was(layer):
    stream = torch.get_rng_state()
    with pytest.raises(ValueError, match=r"eval\(\)"):
        sample(lambda x: standard_normal(x) + layer(x).mean(), torch.zeros(8, 2))
    assert torch.equal(torch.get_rng_state(), stream)
    assert not getattr(layer, "running_mean", torch.zeros(2)).any()


def test_a_programming_error_propagates():
    with pytest.raises(KeyError, match="typo"):
        sample(lambda p: p["typo"], {"a": 0.0})


@pytest.mark.parametrize("through", ["closure", "args", "branching"])
def test_nan_in_the_data_is_blamed_on_the_data(through):
    data = torch.tensor([1.0, math.nan, 3.0])

    def log_prob(x, y=data):
        return dist.Normal(x if through != "branching" or x > -9 else -x, 1).log_prob(y).sum()

    with pytest.raises(ValueError, match=r"data that log_prob reads hold NaN.*\(3,\)"):
        sample(log_prob, 0.0, args=() if through == "closure" else (data,))


@pytest.mark.parametrize("noise", [lambda: torch.rand(()), np.random.rand, random.random])
def test_noise_under_the_rounding_of_a_large_total_is_still_refused(noise):
    with pytest.raises(ValueError, match="random"):
        sample(lambda x: standard_normal(x - noise() / 20) - 5e5, torch.zeros(2))
