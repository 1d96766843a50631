"""Pyro models, as they are written, against their exact posteriors."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch

import torchmc.pyro
from tests.checks import assert_mean, assert_moments


def sample(model, **options):
    return torchmc.pyro.sample(model, seed=0, progress=False, **options)


def test_nested_plates_supports_masks_and_scales():
    def model(counts, *, seen):
        pyro.sample("shares", dist.Dirichlet(torch.tensor([1.0, 2, 3])))
        pyro.sample("factor", dist.LKJCholesky(2, 1.0))
        with pyro.plate("groups", 2):
            rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
            pyro.deterministic("wait", 1 / rate)
            with pyro.plate("days", 3), pyro.poutine.mask(mask=seen), pyro.poutine.scale(scale=2.0):
                pyro.sample("counts", dist.Poisson(rate), obs=counts)
        for i in pyro.plate("one by one", 2):
            pyro.sample(f"chance {i}", dist.Beta(2.0, 2.0 + i))

    counts, seen = (
        torch.tensor([[1.0, 7], [2, 9], [50, 8]]).double(),
        torch.tensor([[1, 1], [1, 1], [0, 1]]).bool(),
    )
    stream = torch.get_rng_state()
    result = sample(model, args=(counts,), kwargs={"seen": seen})
    draws = result.draws
    shape, rate = 2 + 2 * (counts * seen).sum(0), 1 + 2 * seen.sum(0)
    assert_moments(draws["rate"], shape / rate, shape / rate**2)
    assert_mean(draws["shares"], [1 / 6, 2 / 6, 3 / 6])
    assert_moments(draws["factor"][..., 1, 0], 0, 1 / 3)
    assert_mean(draws["chance 1"], 0.4)
    assert torch.equal(result.derived["wait"], 1 / draws["rate"]) and draws["rate"].dtype == torch.float64
    assert torch.equal(stream, torch.get_rng_state())


def test_a_support_that_depends_on_another_site():
    def model():
        pyro.sample("part", dist.Uniform(0, pyro.sample("whole", dist.Gamma(2.0, 1.0))))

    draws = sample(model).draws
    assert set(draws) == {"part", "whole"}
    assert_moments(draws["part"], 1, 1)
    assert_moments(draws["whole"], 2, 2)


def test_discrete_sites_are_summed_out():
    def model(y):
        share = pyro.sample("share", dist.Beta(1.0, 1.0))
        with pyro.plate("data", len(y)):
            upper = pyro.sample("upper", dist.Bernoulli(share))
            pyro.sample("y", dist.Normal(20 * upper, 1), obs=y)

    assert_moments(sample(model, args=torch.tensor([0.0, 20, 20, 20])).draws["share"], 4 / 6, 8 / 252)


def test_what_mcmc_cannot_sample_is_refused():
    def subsampling():
        with pyro.plate("rows", 10, subsample_size=3):
            pyro.sample("x", dist.Normal(0, 1))

    with pytest.raises(ValueError, match="'rows' subsamples"):
        sample(subsampling)
    with pytest.raises(ValueError, match="'count' is discrete"):
        sample(lambda: pyro.sample("count", dist.Poisson(3.0)))
    with pytest.raises(ValueError, match=r"init names \['y'\]"):
        sample(lambda: pyro.sample("x", dist.Normal(0, 1)), init={"y": 1.0})


def _bound_by_a_coin():
    pyro.sample("u", dist.Uniform(0, 1 + pyro.sample("z", dist.Bernoulli(0.5))))


def _bound_by_an_index():
    pyro.sample(
        "u", dist.Uniform(0, torch.tensor([1.0, 2])[pyro.sample("z", dist.Categorical(torch.ones(2)))])
    )


def _bound_by_a_coin_and_a_scale():
    width = pyro.sample("a", dist.Gamma(2.0, 1.0)) + pyro.sample("z", dist.Bernoulli(0.5))
    pyro.sample("u", dist.Uniform(0, width))


def _bound_by_a_sign():
    pyro.sample("u", dist.Uniform(0, 1.0 + (pyro.sample("a", dist.Normal(0, 1)) > 0)))


@pytest.mark.filterwarnings("ignore::torchmc.PerformanceWarning")
@pytest.mark.parametrize(
    "model", [_bound_by_a_coin, _bound_by_an_index, _bound_by_a_coin_and_a_scale, _bound_by_a_sign]
)
def test_bounds_that_no_constraint_can_follow_are_refused(model):
    with pytest.raises(ValueError, match="bounds of 'u' change"):
        sample(model)


def test_an_observation_outside_one_components_support_leaves_the_other():
    def model():
        a = pyro.sample("a", dist.Uniform(0, 2))
        pyro.sample("y", dist.Uniform(0, 1 + pyro.sample("z", dist.Bernoulli(a / 2))), obs=torch.tensor(1.5))

    assert_mean(sample(model).draws["a"], 4 / 3)


def test_masked_padding_may_lie_outside_the_support():
    def model(counts):
        rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
        with pyro.plate("days", 3), pyro.poutine.mask(mask=counts >= 0):
            pyro.sample("counts", dist.Poisson(rate), obs=counts)

    assert_moments(sample(model, args=torch.tensor([3.0, 4, -1])).draws["rate"], 3, 1)


def test_predictive_computes_deterministic_sites_for_new_inputs(tmp_path):
    def model(x, y=None):
        mean = pyro.deterministic("mean", pyro.sample("slope", dist.Normal(0, 1)) * x)
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(mean, 1), obs=y)

    x = torch.tensor([1.0, 2.0])
    result = sample(model, args=(x, 2 * x))
    flat = {name: values.flatten(0, 1)[:50] for name, values in result.draws.items()}
    predicted = pyro.infer.Predictive(model, flat)(10 * x)["mean"]
    torch.testing.assert_close(predicted.view(50, 2), 10 * x * flat["slope"][:, None])
    result.save(tmp_path / "result.pt")
    loaded = torchmc.Result.load(tmp_path / "result.pt")
    assert torch.equal(loaded.derived["mean"], result.draws["slope"][..., None] * x)
    assert (
        set(loaded.to_arviz().posterior.data_vars) == {"slope", "mean"} and "mean[1]" in loaded.summary().rows
    )


def test_a_model_with_nothing_to_derive_is_not_replayed(monkeypatch):
    monkeypatch.delattr(torchmc.Result, "map")
    assert sample(lambda: pyro.sample("x", dist.Normal(0, 1))).derived == {}


def test_a_method_that_pyro_has_replaced_is_still_masked():
    def log_prob(x):
        peak = math.log(2 / math.pi)
        return torch.where(x > 0, torch.distributions.HalfCauchy(1.0).log_prob(x), peak) - x.square() / 2

    grid = torch.linspace(-8, 8, 16_000)
    weights = (-grid.square() / 2).exp() / (1 + grid.clamp_min(0).square())
    draws = torchmc.sample(log_prob, 1.0, seed=0, progress=False).draws
    assert_mean(draws < 0, weights[grid < 0].sum() / weights.sum())
