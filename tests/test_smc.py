"""Separate modes and the evidence."""

import functools
import itertools
import math

import pytest
import torch
from torch.distributions import (
    Categorical,
    Exponential,
    Gamma,
    HalfCauchy,
    Independent,
    Laplace,
    MixtureSameFamily,
    Normal,
    Poisson,
    StudentT,
    Uniform,
)

import torchmc
from benchmarks.modes import ThreeModes
from tests.checks import SCHOOLS_LOG_TAU_TAILS, assert_mean, assert_moments, sample, schools_log_prob
from tests.exact import SIZE, SKEWED, largest_error, random_linear
from tests.test_invariance import LIMIT
from torchmc.execution.engine import Engine
from torchmc.model.density import Density
from torchmc.smc.atlas import Atlas
from torchmc.smc.tempering import Population, resampled


def smc(log_prob, start, **options):
    return torchmc.sample_smc(log_prob, start, **({"seed": 0, "progress": False} | options))


def assert_evidence(result, exact):
    assert abs(result.log_evidence - exact) < 4.5 * result.log_evidence_error + 1e-3 < 0.3


def error_after_sweeps(generator):
    """Under an atlas that is fitted to nothing."""
    maps = tuple(random_linear(SIZE, generator, 0.5) for _ in range(3))
    atlas = Atlas(maps, torch.tensor([0.6, 0.3, 0.1], dtype=torch.float64).log())
    engine = Engine(Density(lambda x: SKEWED(x)[1:], elements=1), generator, False)
    population = Population(engine, atlas, 10, 3000, most_moves=3).begin(SIZE)
    start = SKEWED.from_normal(torch.randn(30_000, SIZE, generator=generator, dtype=torch.float64))
    population.point, population.power = SKEWED(start), 1.0
    for _ in range(3):
        population.sweep()
    assert (population.point.position - start).norm(dim=-1).median() > 1
    return largest_error(SKEWED.to_normal(population.point.position))


def test_sweeps_keep_exact_draws(generator):
    assert error_after_sweeps(generator) < LIMIT


def test_dropping_the_jumps_acceptance_test_is_caught(generator, monkeypatch):
    monkeypatch.setattr(Population, "jump_log_acceptance", lambda self, log_ratio: 0 * log_ratio)
    assert error_after_sweeps(generator) > LIMIT


def test_labels_that_ignore_the_position_are_caught(generator, monkeypatch):
    choice = Population._choice
    monkeypatch.setattr(
        Population, "_choice", lambda self, _: choice(self, self.atlas.log_mass.expand(30_000, -1))
    )
    assert error_after_sweeps(generator) > LIMIT


def test_resampling_gives_each_particle_its_due_within_one(generator):
    log_weight = 3 * torch.randn(20, 50, generator=generator)
    log_weight[:, ::7] = -math.inf
    chosen = resampled(log_weight, torch.rand(20, generator=generator), 50)
    counts = torch.nn.functional.one_hot(chosen, 50).sum(1)
    assert ((counts - 50 * log_weight.softmax(1)).abs() < 1).all() and not counts[:, ::7].any()


@pytest.mark.parametrize(
    ("size", "freedom"), [(2, math.inf), (8, math.inf), (32, math.inf), (2, 3), (32, 1), (100, 3)]
)
def test_three_unequal_modes_get_their_weights(size, freedom):
    target = ThreeModes(size, freedom, widest=2.0, seed=0)
    result = smc(target.opaque_log_prob, target.start)
    assert result.draws.shape == (16, 256, size)
    assert_mean(target.shares(result.draws), target.weights)
    assert_evidence(result, 0)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("form", ["logsumexp", "logaddexp", "distribution", "batched"])
def test_a_narrow_component_is_found_wherever_it_lies(form, seed):
    target = ThreeModes(64, math.inf, widest=4.0, seed=seed, scattered=True)
    normals = Independent(Normal(target.means, target.widths[:, None]), 1)
    log_prob = {
        "logaddexp": lambda x: functools.reduce(torch.logaddexp, target.terms(x)),
        "distribution": MixtureSameFamily(Categorical(target.weights), normals).log_prob,
    }.get(form, target.log_prob)
    result = smc(log_prob, target.start, batched=form == "batched", particles=1024)
    assert_mean(target.shares(result.draws), target.weights)
    assert_evidence(result, 0)


def test_the_labels_of_a_mixture_model_switch_evenly(generator):
    data = torch.randn(90, generator=generator) + torch.tensor([-4.0, 0, 4]).repeat(30)
    prior = Normal(torch.zeros(3), 5)
    result = smc(
        lambda x: prior.log_prob(x).sum() + Normal(x, 1).log_prob(data[:, None]).logsumexp(1).sum(), prior
    )
    orders = torch.tensor(list(itertools.permutations(range(3))))
    assert_mean((result.draws.argsort(-1)[..., None, :] == orders).all(-1), 1 / 6)


def test_modes_with_independent_heavy_tails():
    def log_prob(x):
        return torch.logaddexp(StudentT(2, 5).log_prob(x).sum(), StudentT(2, -5, 2).log_prob(x).sum() + 1)

    result = smc(log_prob, Normal(torch.zeros(40), 10))
    assert_mean(result.draws.median(-1).values > 0, 1 / (1 + math.e))
    assert_evidence(result, math.log(1 + math.e))


@pytest.mark.filterwarnings("ignore::torchmc.ConvergenceWarning")
def test_a_kinked_mode_beside_a_heavy_tailed_one_is_not_lost():
    def log_prob(x):
        return torch.logaddexp(StudentT(2, 5, 0.5).log_prob(x).sum(), Laplace(-5, 1).log_prob(x).sum())

    result = smc(log_prob, Normal(torch.zeros(48), 10))
    miss = abs((result.draws.median(-1).values > 0).double().mean() - 0.5)
    assert miss < (0.05 if result.converged else 0.25)


def test_modes_cut_by_an_edge_keep_their_mass():
    box = Uniform(torch.zeros(2), 10 * math.pi)

    def eggbox(x):
        return (2 + (x / 2).cos().prod(-1)) ** 5

    line = (torch.arange(2000, dtype=torch.float64) + 0.5) * 10 * math.pi / 2000
    exact = eggbox(torch.cartesian_prod(line, line)).logsumexp(0) - 2 * math.log(2000)
    assert_evidence(smc(lambda x: box.log_prob(x).sum() + eggbox(x), box), float(exact))


def test_a_hierarchy_with_no_mode_is_right_in_its_neck():
    start = {"mu": Normal(0, 5), "tau": HalfCauchy(5), "theta": Normal(torch.zeros(8), 10)}
    result = smc(schools_log_prob, start)
    assert_mean(result.draws["tau"].log() < SCHOOLS_LOG_TAU_TAILS[0], 0.05)
    assert abs(result.log_evidence + 31.31) < 0.05  # By quadrature over mu and tau.


def test_one_constrained_coordinate_with_args_and_files(tmp_path):
    def log_prob(rate, count):
        return Gamma(2, 1).log_prob(rate) + Poisson(rate).log_prob(count)

    stream = torch.get_rng_state()
    result = smc(log_prob, Exponential(0.1), args=torch.tensor(5.0), particles=1000)
    assert torch.equal(stream, torch.get_rng_state()) and result.draws.numel() == 1000
    assert_moments(result.draws, 3.5, 1.75)
    assert_evidence(result, math.log(6 / 2**7))
    assert torch.equal(
        result.draws, smc(log_prob, Exponential(0.1), args=torch.tensor(5.0), particles=1000).draws
    )
    result.save(tmp_path / "result.pt")
    assert torchmc.Result.load(tmp_path / "result.pt").log_evidence == result.log_evidence
    assert "Log evidence -3.0" in repr(result.summary()) and result.to_arviz().posterior["x"].size == 1000


def test_a_uniform_start_does_not_cut_the_posterior():
    result = smc(lambda x: Normal(1, 1).log_prob(x).sum(), Uniform(-torch.ones(2), 1))
    assert_moments(result.draws, 1, 1)


def test_the_standard_error_is_the_spread_between_seeds():
    results = [
        smc(lambda x: (x - x.exp()).sum(), Normal(torch.zeros(2), 3), particles=1024, seed=seed)
        for seed in range(12)
    ]
    errors = torch.tensor([result.log_evidence / result.log_evidence_error for result in results])
    assert 0.45 < errors.square().mean().sqrt() < 1.9


@pytest.mark.parametrize(
    ("log_prob", "message"),
    [
        (lambda x: -(x[0] ** 2) + 0 * x[1], ""),
        (lambda x: (9 * (3 * x).cos() - x.square() / 200).sum(), "still finding"),
    ],
    ids=["improper", "hundreds of modes"],
)
def test_what_cannot_be_weighed_is_not_called_converged(log_prob, message):
    with pytest.warns(torchmc.ConvergenceWarning) as caught:
        assert not smc(log_prob, Normal(torch.zeros(2), 10), particles=512).converged
    assert any(message in str(warning.message) for warning in caught)


def test_sample_points_to_it_when_chains_disagree():
    with pytest.warns(torchmc.ConvergenceWarning, match="sample_smc"):
        sample(lambda x: -((x.abs() - 1) * 20).square().sum(), torch.zeros(1), tune=200, draws=300)


@pytest.mark.parametrize(
    ("start", "options", "message"),
    [
        (torch.zeros(2), {}, "Distribution"),
        (Poisson(1.0), {}, "discrete"),
        (Normal(0, 1), {"particles": 10}, "at least 128"),
        (Normal(0, 1), {"group": "world"}, "process group"),
        (Normal(-99, 1), {}, "No draw from start is finite"),
    ],
)
def test_bad_input_is_refused(start, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        smc(lambda x: Exponential(1.0).log_prob(x), start, **options)
