"""Posteriors over a module's parameters, and what is computed from their draws."""

import copy

import arviz
import pytest
import torch
from torch import nn
from torch.distributions import Categorical, HalfNormal, Normal

import torchmc
from tests.checks import assert_mean, assert_moments, sample, standard_normal

QUIET = {"seed": 0, "progress": False}


def noisy(output):
    return Normal(output, 0.5)


@pytest.fixture
def problem(generator):
    """A network in training mode, and data. Given the rest, its last layer's posterior is normal."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Dropout(), nn.Linear(3, 1))
    return net, torch.randn(30, 2, generator=generator), torch.randn(30, generator=generator)


def exact_last_layer(net, x, y):
    with torch.no_grad():
        features = torch.cat([copy.deepcopy(net).eval()[:4](x), torch.ones(len(x), 1)], 1)
    covariance = (features.T @ features / 0.25 + torch.eye(4)).inverse()
    return features, covariance @ features.T @ y / 0.25, covariance


@pytest.mark.parametrize("form", [torch.clone, lambda t: t.double().numpy()], ids=["tensors", "arrays"])
def test_a_last_layer_has_its_exact_posterior_and_the_module_is_untouched(problem, form):
    net, x, y = problem
    net[0].eval()
    net[4].weight.grad = torch.ones(1, 3)
    before, stream = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    posterior = torchmc.ModulePosterior(net, noisy, Normal(0, 1), parameters="4")
    result = posterior.sample(form(x), form(y), **QUIET)

    features, mean, covariance = exact_last_layer(net, x, y)
    drawn = torch.cat([result.draws["4.weight"][:, :, 0], result.draws["4.bias"]], -1)
    assert_moments(drawn, mean, covariance.diag())
    variance = (features @ covariance * features).sum(1)
    assert_moments(posterior.outputs(result, x, chunk_size=100)[..., 0], features @ mean, variance)
    assert_moments(posterior.predict(result, x, seed=0)[..., 0], features @ mean, variance + 0.25)

    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert [part.training for part in net] == [False, True, True, True, True]
    assert [p.grad is None for p in net.parameters()] == [True] * 4 + [False, True]
    assert torch.equal(net[4].weight.grad, torch.ones(1, 3)) and torch.equal(stream, torch.get_rng_state())


def test_loo_matches_exact_leave_one_out_and_labels_reach_arviz(problem):
    net, x, y = problem
    posterior = torchmc.ModulePosterior(net, noisy, {"4.*": Normal(0, 1)})
    result = posterior.sample(x, y, ess=4000, **QUIET)
    cases = [f"case {i}" for i in range(30)]
    derived = result.map(lambda p: {"size": p["4.weight"].norm()})
    data = posterior.to_arviz(
        result, x, y, seed=0, derived=derived, dims={"y": ["case"]}, coords={"case": cases}
    )
    assert data.log_likelihood["y"].dims[:3] == ("chain", "draw", "case")
    assert data.observed_data["y"].sel(case="case 3").item() == y[3]
    assert data.posterior["size"].shape == result.stats["lp"].shape

    exact = 0.0
    for i in range(30):
        others, own = torch.arange(30) != i, exact_last_layer(net, x, y)[0][i]
        _, mean, covariance = exact_last_layer(net, x[others], y[others])
        exact += Normal(own @ mean, (own @ covariance @ own + 0.25).sqrt()).log_prob(y[i])
    assert arviz.loo(data, pointwise=True).elpd_i.sum().item() == pytest.approx(exact.item(), abs=0.5)


def test_extras_and_hierarchical_priors_give_the_density_written_by_hand(generator):
    net, x, labels = nn.Linear(2, 3), torch.randn(9, 2, generator=generator), torch.arange(9) % 3
    posterior = torchmc.ModulePosterior(
        net,
        lambda output, extras: Categorical(logits=output * extras["sharpness"]),
        {"*": lambda extras: Normal(0, extras["scale"]), "bias": HalfNormal(2)},
        extras={"scale": HalfNormal(1), "sharpness": Normal(1, 0.1)},
    )
    assert set(posterior.constraints) == {"bias", "scale"} and (posterior.init["bias"] > 0).all()
    p = {name: value + 0.3 for name, value in posterior.init.items()}
    expected = (
        Categorical(logits=(x @ p["weight"].T + p["bias"]) * p["sharpness"]).log_prob(labels).sum()
        + Normal(0, p["scale"]).log_prob(p["weight"]).sum()
        + HalfNormal(2).log_prob(p["bias"]).sum()
        + HalfNormal(1).log_prob(p["scale"])
        + Normal(1, 0.1).log_prob(p["sharpness"])
    )
    torch.testing.assert_close(posterior(p, x, labels), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parameters": "4.wieght"}, "parameters names '4.wieght'"),
        ({"prior": {"4": Normal(0, 1)}, "parameters": "0"}, "no entry for"),
        ({"prior": Normal(torch.zeros(7), 1)}, "prior for '0.weight' has shape"),
        ({"likelihood": lambda output: noisy(output.expand(-1, 2))}, "targets have"),
    ],
)
def test_mistakes_are_named(problem, options, message):
    net, x, y = problem
    with pytest.raises(ValueError, match=message):
        torchmc.ModulePosterior(net, **{"likelihood": noisy, "prior": Normal(0, 1)} | options).sample(x, y)


def test_map_follows_a_function_that_vmap_cannot():
    result = sample(standard_normal, torch.zeros(2))
    mapped = result.map(lambda x, floor: x[0] if x[0] > floor else 0 * x[0], 0.0)
    torch.testing.assert_close(mapped, result.draws[..., 0].clamp_min(0))
    assert_mean(mapped, (2 * torch.pi) ** -0.5)
    with pytest.raises(IndexError):
        result.map(lambda x: x[5])


class _Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_noise, self.log_spread = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))
        self.level = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return self.level + 0 * x


@pytest.mark.parametrize("reference", ["attribute", "closure"])
def test_the_likelihood_sees_the_sampled_parameters(reference):
    module, y = _Noisy(), torch.tensor([3.0, -3.0] * 20)
    held = module.log_noise
    posterior = torchmc.ModulePosterior(
        module,
        lambda out: Normal(out, (module.log_noise if reference == "attribute" else held).exp()),
        {"log_noise": Normal(0, 1)},
    )
    result = posterior.sample(y, y, **QUIET)
    grid = torch.linspace(0, 3, 2000)
    weights = (Normal(0, 1).log_prob(grid) + 40 * Normal(0, grid.exp()).log_prob(y[0])).softmax(0)
    assert_mean(result.draws["log_noise"], weights @ grid)
    assert_mean(posterior.predict(result, y[:1], seed=0).square(), weights @ (2 * grid).exp())
    expected = Normal(0, result.draws["log_noise"].exp()).log_prob(y[0])
    torch.testing.assert_close(posterior.log_likelihood(result, y, y)[..., 0], expected)


def test_a_prior_sees_the_sampled_parameters():
    module, y = _Noisy(), torch.zeros(1)
    prior = {"log_spread": Normal(0, 0.3), "level": lambda _: Normal(0, module.log_spread.exp())}
    draws = torchmc.ModulePosterior(module, lambda out: Normal(0 * out, 1), prior).sample(y, y, **QUIET).draws
    assert_moments(draws["level"] / draws["log_spread"].exp(), 0, 1)


def test_a_tensor_made_beforehand_from_a_sampled_parameter_is_refused():
    module, y = _Noisy(), torch.zeros(3)
    noise = module.log_noise.exp()
    with pytest.raises(ValueError, match="computed from 'log_noise' beforehand"):
        torchmc.ModulePosterior(module, lambda out: Normal(out, noise), Normal(0, 1)).sample(y, y)
