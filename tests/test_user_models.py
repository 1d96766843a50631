"""Models in the styles that people write them. Each must converge, and recover what simulated its data."""

import math

import numpy as np
import pytest
import torch
from torch import distributions as dist
from torch import nn
from torch.distributions import constraints
from torch.func import functional_call
from torch.nn import functional

import torchmc
from tests.checks import assert_moments, sample


def tensor(values):
    return torch.tensor(values, dtype=torch.float32)


def linear_regression(rng):
    x = rng.normal(50, 10, (200, 2))
    x, y = torch.from_numpy(x), torch.from_numpy(3 + x @ [0.5, -1.0] + rng.normal(0, 2, 200))

    def log_prob(p):
        return dist.Normal(p["a"] + x @ p["b"], p["s"]).log_prob(y).sum() + dist.HalfNormal(5.0).log_prob(
            p["s"]
        )

    return (
        log_prob,
        {"a": 0, "b": [0, 0], "s": 1},
        {"s": constraints.positive},
        {"a": 3, "b": [0.5, -1], "s": 2},
    )


def logistic_module(rng):
    x, model = tensor(rng.normal(size=(300, 3))), nn.Linear(3, 1)
    y = tensor(rng.random(300)) < (x @ tensor([1, -2, 0])).sigmoid()

    def log_prob(p):
        logits = functional_call(model, p, x).squeeze(-1)
        loss = functional.binary_cross_entropy_with_logits(logits, y.float(), reduction="sum")
        return -loss - sum(w.pow(2).sum() for w in p.values()) / 50

    return log_prob, dict(model.named_parameters()), None, {"weight": [[1, -2, 0]], "bias": [0]}


def softmax_regression(rng):
    x, weights = tensor(rng.normal(size=(300, 2))), [[1.0, -1.0], [0.0, 2.0]]
    y = (functional.pad(x @ tensor(weights), (1, 0)) + tensor(rng.gumbel(size=(300, 3)))).argmax(1)

    def log_prob(p):
        logits = torch.cat([torch.zeros(300, 1), x @ p["w"]], 1)
        return (
            -functional.cross_entropy(logits, y, reduction="sum") + dist.Normal(0, 3).log_prob(p["w"]).sum()
        )

    return log_prob, {"w": torch.zeros(2, 2)}, None, {"w": weights}


def negative_binomial(rng):
    counts = torch.from_numpy(rng.negative_binomial(4, 0.3, 300))

    def log_prob(p):
        return dist.NegativeBinomial(p["r"], p["q"]).log_prob(counts).sum() - p["r"] / 10

    supports = {"r": constraints.positive, "q": constraints.unit_interval}
    return log_prob, {"r": 1.0, "q": 0.5}, supports, {"r": 4, "q": 0.7}


def robust_location(rng):
    y = tensor(100 + 3 * rng.standard_t(4, 300))

    def log_prob(p):
        return dist.StudentT(p["df"], p["m"], p["s"]).log_prob(y).sum() + dist.Gamma(2, 0.1).log_prob(p["df"])

    supports = {"df": constraints.greater_than(1), "s": constraints.positive}
    return log_prob, {"df": 5, "m": y.mean(), "s": y.std()}, supports, {"df": 4, "m": 100, "s": 3}


def beta_binomial(rng):
    wins = tensor(rng.binomial(40, rng.beta(6, 14, 25)))

    def log_prob(p):
        rates = dist.Beta(p["m"] * p["k"], (1 - p["m"]) * p["k"]).log_prob(p["rate"])
        return (rates + dist.Binomial(40, p["rate"]).log_prob(wins)).sum() + dist.LogNormal(3, 1).log_prob(
            p["k"]
        )

    supports = {"rate": constraints.unit_interval, "m": constraints.unit_interval, "k": constraints.positive}
    return log_prob, {"rate": np.full(25, 0.5), "m": 0.5, "k": 10}, supports, {"m": 0.3, "k": 20}


def poisson_groups(rng):
    group = rng.integers(12, size=120)
    y = tensor(rng.poisson(np.exp(rng.normal(1, 0.4, 12))[group]))

    def log_prob(p):
        prior = dist.Normal(p["mu"], p["tau"]).log_prob(p["u"]).sum() + dist.Exponential(1).log_prob(p["tau"])
        return prior + dist.Poisson(p["u"][group].exp()).log_prob(y).sum()

    return (
        log_prob,
        {"u": torch.zeros(12), "mu": 0, "tau": 1},
        {"tau": constraints.positive},
        {"mu": 1, "tau": 0.4},
    )


def mixture(rng):
    y = tensor(rng.normal(rng.choice([-2, 2], 300, p=[0.3, 0.7])))

    def log_prob(p):
        model = dist.MixtureSameFamily(dist.Categorical(p["w"]), dist.Normal(p["m"], 1.0))
        return model.log_prob(y).sum() + dist.Normal(0, 3).log_prob(p["m"]).sum()

    supports = {"w": constraints.simplex, "m": torchmc.ordered}
    return log_prob, {"w": [0.5, 0.5], "m": [-1, 1]}, supports, {"w": [0.3, 0.7], "m": [-2, 2]}


def covariance(rng):
    y = tensor(rng.multivariate_normal([0, 0], [[1, 1.2], [1.2, 4]], 150))

    def log_prob(p):
        model = dist.MultivariateNormal(torch.zeros(2), scale_tril=torch.diag(p["sd"]) @ p["L"])
        return model.log_prob(y).sum() + dist.LKJCholesky(2, 2.0).log_prob(p["L"]) - p["sd"].sum() / 5

    supports = {"sd": constraints.positive, "L": constraints.corr_cholesky}
    return log_prob, {"sd": torch.ones(2), "L": torch.eye(2)}, supports, {"sd": [1, 2]}


def gaussian_process(rng):
    x = torch.linspace(0, 10, 30, dtype=torch.float64)[:, None]
    y = x[:, 0].sin() + torch.from_numpy(rng.normal(0, 0.2, 30))

    def log_prob(p):
        kernel = (-((torch.cdist(x, x) / p["length"]) ** 2) / 2).exp() + p["noise"] ** 2 * torch.eye(30)
        prior = sum(dist.LogNormal(0.0, 1.0).log_prob(value) for value in p.values())
        return prior + dist.MultivariateNormal(0 * y, kernel).log_prob(y)

    return log_prob, {"length": np.float64(1), "noise": 1}, constraints.positive, {"noise": 0.2}


def ordinal(rng):
    x = rng.normal(size=300)
    x, y = tensor(x), torch.from_numpy(np.digitize(1.5 * x + rng.logistic(size=300), [-1, 0.5, 2]))

    def log_prob(p):
        below = torch.sigmoid(p["cuts"] - p["b"] * x[:, None])
        shares = torch.diff(below, prepend=torch.zeros(300, 1), append=torch.ones(300, 1))
        return shares[torch.arange(300), y].log().sum() - p["cuts"].square().sum() / 50

    return log_prob, {"cuts": [-1, 0, 1], "b": 0}, {"cuts": torchmc.ordered}, {"cuts": [-1, 0.5, 2], "b": 1.5}


def censored_survival(rng):
    times = tensor(2 * rng.weibull(1.5, 200))
    seen = times < 3

    def log_prob(p):
        model = dist.Weibull(p["scale"], p["shape"])
        return model.log_prob(times[seen]).sum() - (~seen).sum() * (3 / p["scale"]) ** p["shape"]

    return log_prob, {"scale": 1, "shape": 1}, constraints.positive, {"scale": 2, "shape": 1.5}


def logistic_growth(rng):
    def solve(rate, capacity):
        sizes = [torch.tensor(1.0)]
        for _ in range(12):
            sizes.append(sizes[-1] + rate * sizes[-1] * (1 - sizes[-1] / capacity))
        return torch.stack(sizes)

    y = solve(0.6, 20) * tensor(rng.lognormal(0, 0.1, 13))

    def log_prob(p):
        prior = dist.LogNormal(3.0, 1.0).log_prob(p["capacity"])
        return prior + dist.LogNormal(solve(**p).log(), 0.1).log_prob(y).sum()

    supports = {"rate": constraints.interval(0, 1), "capacity": constraints.positive}
    return log_prob, {"rate": 0.5, "capacity": 10}, supports, {"rate": 0.6, "capacity": 20}


def hidden_markov(rng):
    y = tensor(rng.normal(3 * (np.cumsum(rng.random(30) < 0.2) % 2)))

    def log_prob(p):
        emissions = dist.Normal(torch.stack([torch.zeros(()), p["level"]]), 1).log_prob(y[:, None])
        forward = emissions[0] - math.log(2)
        for emission in emissions[1:]:
            forward = torch.logsumexp(forward[:, None] + p["moves"].log(), 0) + emission
        return forward.logsumexp(0) + p["moves"].log().sum() + dist.Normal(3, 1).log_prob(p["level"])

    return (
        log_prob,
        {"moves": torch.full((2, 2), 0.5), "level": 3},
        {"moves": constraints.simplex},
        {"level": 3},
    )


def missing_values(rng):
    y = tensor(rng.normal(5, 2, 60))
    y[::10] = math.nan

    def log_prob(p):
        filled = y.clone()
        filled[y.isnan()] = p["missing"]
        return dist.Normal(p["m"], functional.softplus(p["s"])).log_prob(filled).sum() - p["s"] ** 2 / 50

    return log_prob, {"missing": torch.zeros(6), "m": 0.0, "s": 0.0}, None, {"m": 5, "s": 1.85}


MODELS = [
    linear_regression,
    logistic_module,
    softmax_regression,
    negative_binomial,
    robust_location,
    beta_binomial,
    poisson_groups,
    mixture,
    covariance,
    gaussian_process,
    ordinal,
    censored_survival,
    logistic_growth,
    hidden_markov,
    missing_values,
]


@pytest.mark.parametrize("model", MODELS)
def test_default_options_recover_the_truth(model, capfd):
    log_prob, init, supports, truth = model(np.random.default_rng(0))
    result = sample(log_prob, init, constraints=supports)
    assert result.converged and capfd.readouterr().err == ""
    for name, value in truth.items():
        draws = result.draws[name].flatten(0, 1)
        assert ((draws.mean(0) - tensor(value)).abs() < 4 * draws.std(0)).all(), name


@pytest.mark.filterwarnings("always::torchmc.PerformanceWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_density_through_an_lstm_matches_quadrature(dtype, capfd, recwarn):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = nn.LSTM(1, 3).to(dtype)

    def log_prob(x):
        return 10 * network(x.expand(4, 1))[0].sum() - x * x / 2

    draws = sample(log_prob, torch.zeros((), dtype=dtype)).draws
    grid = torch.linspace(-8, 8, 200, dtype=dtype)
    weights = torch.stack([log_prob(x).detach() for x in grid]).softmax(0)
    mean = weights @ grid
    assert_moments(draws, mean, weights @ (grid - mean) ** 2)
    assert len(recwarn) <= 1 and capfd.readouterr().err == ""
