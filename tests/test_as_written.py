"""The density that is sampled is the one that was written."""

import math

import pytest
import torch
from torch import distributions as dist
from torch.distributions import constraints

import torchmc
from tests.checks import assert_mean, assert_moments, sample, standard_normal
from torchmc.execution import ticks
from torchmc.model import tracing

GRID = torch.linspace(-12, 12, 48_000, dtype=torch.float64)
DATA = torch.randn(1000, generator=torch.Generator().manual_seed(0))


def share_below(log_prob, bound=0):
    return log_prob(GRID).softmax(0)[bound > GRID].sum()


NAN_SLOPES = {
    "power": lambda x: -(x**2) / 2 - torch.where(x > 0, x**1.5, 0.0),
    "root of a mask": lambda x: -(x**2) / 2 - (x * (x > 0)).sqrt() ** 3,
    "logarithm": lambda x: -(x**2) / 2 + torch.where(x > 1, x * x.log(), 0.0) / 4,
    "far from init": lambda x: -((x + 8) ** 2) / 2 - torch.where(x > -8, (x + 8) ** 1.5, 0.0),
}


@pytest.mark.parametrize("name", NAN_SLOPES)
def test_a_nan_gradient_is_no_wall(name):
    log_prob, bound = NAN_SLOPES[name], -8 * (name == "far from init")
    result = sample(log_prob, 0.0)
    assert_mean(result.draws < bound, share_below(log_prob, bound))
    assert sum(result.gradient_evaluations.values()) < 20_000


def test_a_nan_gradient_is_no_wall_for_particles_or_rows():
    log_prob = NAN_SLOPES["power"]
    draws = torchmc.sample_smc(log_prob, dist.Normal(0, 3), seed=0, progress=False).draws
    assert_mean(draws < 0, share_below(log_prob))
    draws = sample(lambda x, row: log_prob(x - row), 0.0, observations=torch.tensor([-5.0, 0.0])).draws
    assert_mean(draws < torch.tensor([-5, 0]), share_below(log_prob))


def test_a_kernel_matrix_with_a_root_of_zero_on_its_diagonal():
    squares = (torch.arange(3.0)[:, None] - torch.arange(3.0)).square()

    def log_prob(x, safe=False):
        distance = squares.sqrt() * (-x / 2).exp() if safe else (squares / x.exp()).sqrt()
        return standard_normal(x) - (-distance).exp().sum()

    grid = GRID[::20].float()
    weights = torch.vmap(lambda x: log_prob(x, safe=True))(grid).softmax(0)
    assert_mean(sample(log_prob, 0.0).draws, weights @ grid)


def test_a_gradient_that_cannot_be_mended_is_named():
    def log_prob(x):
        return standard_normal(x) - (x - x.detach()).clamp_max(torch.where(x < 0, 1, 0)).sqrt().where(
            x < 0, 0
        )

    with pytest.warns(torchmc.ConvergenceWarning) as caught:
        result = sample(log_prob, 3.0, draws=100, tune=100, kernel=torchmc.GHMC(levels=1))
    assert (
        "no finite gradient for x" in str(caught[0].message) and 0.3 < (result.draws < 0).float().mean() < 0.7
    )


def _beside_data(pair):
    def log_prob(p):
        priors = standard_normal(p["a"]) + standard_normal(p["b"])
        return priors + standard_normal(pair(p["a"], p["b"]) - 3) + standard_normal(DATA - p["c"])

    return log_prob, {"a": 0.0, "b": 0.0, "c": 0.0}


@pytest.mark.parametrize(
    "pair",
    [
        lambda a, b: torch.tensor([a, b]),
        lambda a, b: torch.as_tensor([[a, 3], [3.0, b]], dtype=torch.float64),
        lambda a, b: a.new_tensor((a, b)),
    ],
)
def test_a_tensor_made_of_parameters_follows_them(pair):
    assert_moments(sample(*_beside_data(pair)).draws["a"], 1.5, 0.5)


@pytest.mark.filterwarnings("ignore:Converting a tensor")
@pytest.mark.parametrize("watched", [True, False])
def test_numbers_copied_out_are_not_frozen(watched, monkeypatch):
    if not watched:  # As for a way out of torch that we do not know of.
        monkeypatch.setattr(tracing, "_EXPORTS", set())
    with pytest.warns(torchmc.PerformanceWarning, match="one chain at a time"):
        sampler = torchmc.Sampler(*_beside_data(lambda a, b: torch.Tensor([a, b])), tune=30, chains=4, seed=0)
        sampler.warmup()
    low, high = sampler._core.engine.density(torch.tensor([[0.0, 0, 0], [1, 0, 0]])).log_density
    assert high - low == pytest.approx(2, abs=1e-3)


def test_ticks_that_go_wrong_only_near_the_posterior_are_caught(monkeypatch):
    def tick(kernel, density, noise, inputs):
        state, row = real(kernel, density, noise, inputs)
        return state._replace(point=state.point._replace(log_density=state.point.log_density * 0 - 9)), row

    real = ticks._tick
    sampler = torchmc.Sampler(standard_normal, torch.zeros(3), seed=0, progress=False)
    sampler.warmup()
    monkeypatch.setattr(ticks, "_tick", tick)
    monkeypatch.setattr(ticks, "_TRANSCRIBED", ticks.Cache())
    with pytest.warns(torchmc.ConvergenceWarning) as caught:
        sampler.run(draws=20, max_gradients=5000)
    assert "differs from log_prob at the draws" in str(caught[0].message)


def _caught_cholesky(x):
    try:
        torch.linalg.cholesky(x.view(1, 1))
    except torch.linalg.LinAlgError:
        return -x * x / 8
    return -x * x / 2


def _caught_support(x):
    try:
        return dist.HalfNormal(1.0).log_prob(x) + math.log(math.pi / 2) / 2
    except ValueError:
        return -x * x / 8


@pytest.mark.parametrize("log_prob", [_caught_cholesky, _caught_support])
def test_a_users_own_handler_runs(log_prob):
    assert_mean(sample(log_prob, 3.0, chains=4).draws < 0, 2 / 3)


@pytest.mark.parametrize("penalty", [-math.inf, -1e10, torch.tensor(-math.inf)])
def test_a_handler_that_rejects_still_rejects(penalty):
    def log_prob(x):
        try:
            return dist.HalfNormal(1.0).log_prob(x)
        except ValueError:
            return penalty

    draws = sample(log_prob, 3.0, chains=4).draws
    assert draws.min() >= 0
    assert_mean(draws, (2 / math.pi) ** 0.5)


HALVES = dist.Uniform(torch.tensor([-2.0, -1.0]), torch.tensor([1.0, 2.0]))
DISCARDED = {
    "value": (lambda x: torch.where(x > 0, dist.Exponential(1.0).log_prob(x), -x * x / 2), 0.5562),
    "argument": (
        lambda x: -x * x / 2 + torch.where(x > 0, dist.Bernoulli(1 - x / 99).log_prob(torch.ones(())), 0),
        0.502,
    ),
    "sum": (lambda x: dist.Gamma(3.0, 1.0).log_prob(x).logaddexp(dist.Normal(0, 1).log_prob(x)), 0.25),
    "mixture": (
        lambda x: (
            dist.MixtureSameFamily(dist.Categorical(torch.tensor([0.75, 0.25])), HALVES).log_prob(x)
            - x * x / 2
        ),
        0.5415,
    ),
}


@pytest.mark.parametrize("name", DISCARDED)
def test_a_failed_check_in_a_term_that_is_discarded_is_no_wall(name):
    log_prob, share = DISCARDED[name]
    assert_mean(sample(log_prob, 0.5).draws < 0, share)


def test_missing_data_may_be_masked_after_the_fact():
    y, x = torch.tensor([1.0, math.nan, 3.0]), torch.tensor([[1.0], [math.nan], [1.0]])
    draws = sample(
        lambda b: dist.Normal(x @ b, 1).log_prob(y).where(~y.isnan(), 0).sum(), torch.zeros(1)
    ).draws
    assert_moments(draws, 2, 0.5)


@pytest.mark.parametrize(("weight", "dtype"), [(0.03, torch.float64), (0.1, torch.float32)])
def test_a_sparse_simplex_keeps_its_last_share(weight, dtype):
    shares = torch.full((4,), 0.25, dtype=dtype)
    result = sample(
        dist.Dirichlet(4 * weight * shares).log_prob, shares, constraints=constraints.simplex, ess=4000
    )
    assert_mean(result.draws, 0.25)


def test_a_density_that_is_steep_at_zero_is_not_called_improper():
    draws = sample(dist.Gamma(0.1, 1.0).log_prob, 1.0, constraints=constraints.positive, ess=4000).draws
    assert_mean(draws < 1e-10, 0.1051)


@pytest.mark.parametrize("observations", [None, torch.zeros(1)])
@pytest.mark.parametrize(
    ("log_prob", "constraint", "init"),
    [
        (dist.Beta(2.0, 0.1).log_prob, constraints.unit_interval, torch.tensor(0.5)),
        (dist.Beta(2.0, 0.1).log_prob, constraints.unit_interval, torch.tensor(0.5).double()),
        (dist.Gamma(0.01, 1.0).log_prob, constraints.positive, torch.tensor(0.5)),
        (lambda x: dist.Gamma(0.1, 1.0).log_prob(x - 5), constraints.greater_than(5), torch.tensor(6.0)),
    ],
)
def test_mass_that_the_dtype_cannot_hold_is_named(log_prob, constraint, init, observations):
    with pytest.warns(torchmc.ConvergenceWarning, match="x ran to the limits of floating point"):
        sample(
            lambda x, *_: log_prob(x),
            init,
            constraints=constraint,
            observations=observations,
            max_gradients=100_000,
        )


def test_a_little_mass_at_a_bound_raises_no_alarm():
    draws = sample(dist.Beta(0.5, 0.5).log_prob, 0.5, constraints=constraints.unit_interval).draws
    assert_mean(draws < 0.9, 0.7952)
