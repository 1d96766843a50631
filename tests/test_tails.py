"""Quick versions of the tail and calibration studies, and runs that must own up to being wrong."""

import copy

import numpy as np
import pytest
import torch
from torch.distributions import StudentT, constraints

import torchmc
from benchmarks import calibration, study
from benchmarks.measure import tail_shares
from benchmarks.targets import load
from tests.checks import SCHOOLS, SCHOOLS_LOG_TAU_TAILS, assert_mean, assert_moments, sample, standard_normal

# With the last, the first flow looks cheap by missing a neck that only the second one's chains enter.
RUNS = [*((name, 0) for name in ["funnel", "funnel100", "two_level", "nested", "banana"]), ("nested", 5)]


@pytest.mark.parametrize(("name", "seed"), RUNS)
def test_default_options_get_both_tails(name, seed):
    target = load(name)
    result = study.run(target, ess=4000, seed=seed)
    shares = np.array(list(tail_shares(target, target.unconstrain(study.arrays(result))).values()))
    assert result.converged and result.choices["flow"].startswith("IAF")
    assert shares.min() >= 0.03 and shares.max() <= 0.075
    assert study.gradients(result) < 400_000


@pytest.mark.parametrize("seed", range(3))
def test_centred_eight_schools(seed):
    result = sample(**SCHOOLS, ess=4000, seed=seed)
    low, high = SCHOOLS_LOG_TAU_TAILS
    assert result.converged
    assert_mean(torch.stack([result.draws["tau"].log() < low, result.draws["tau"].log() > high], -1), 0.05)


def test_ranks_are_uniform():
    ranks, converged, _ = zip(*map(calibration.ranks, range(20)), strict=True)
    assert all(converged)
    assert min(calibration.uniformity(column, bins=4) for column in np.array(ranks).T) > 0.001


def zuko_flow(size):
    import zuko

    with torch.random.fork_rng():
        torch.manual_seed(0)
        return zuko.flows.MAF(size, transforms=2, hidden_features=(32,), activation=torch.nn.ELU)


def test_a_users_flow_is_trained_on_a_copy():
    flow = zuko_flow(2)
    before = copy.deepcopy(flow.state_dict())
    result = sample(
        lambda x: standard_normal(torch.stack([x[0], x[1] - x[0] ** 2 / 2])), torch.zeros(2), flow=flow
    )
    assert result.converged
    assert_moments(result.draws, [0, 0.5], [1, 1.5])
    torch.testing.assert_close(flow.state_dict(), before)


def test_a_fixed_step_that_misses_the_neck_is_not_called_converged():
    with pytest.warns(torchmc.ConvergenceWarning):
        result = sample(
            **SCHOOLS, flow=zuko_flow(10), kernel=torchmc.GHMC(dynamics="gaussian", levels=1), draws=1000
        )
    assert not result.converged
    assert any("diverged" in sentence and "tau is low" in sentence for sentence in result.warnings)


@pytest.mark.parametrize("widths", [(0.1, 0.1), (0.02, 0.2)])
def test_separate_modes_are_named_and_both_kept(widths):
    def log_prob(p):
        parts = [
            torch.distributions.Normal(m, w).log_prob(p["b"])
            for m, w in zip((-1.5, 1.5), widths, strict=True)
        ]
        return torch.logaddexp(*parts) + standard_normal(p["a"])

    with pytest.warns(torchmc.ConvergenceWarning, match="disagree about b.*different modes"):
        result = sample(
            log_prob, {"a": 0.0, "b": -1.0 if widths[0] < widths[1] else 0.0}, max_gradients=200_000
        )
    assert not result.converged and result.draws["b"].min() < -1 < 1 < result.draws["b"].max()


@pytest.mark.parametrize(
    ("term", "constraint"),
    [
        (lambda b: 0 * b, None),
        (torch.nn.functional.logsigmoid, None),
        (lambda b: -b.log(), constraints.positive),
    ],
    ids=["flat", "separated", "scale"],
)
def test_improper_posteriors_are_named(term, constraint):
    with pytest.warns(torchmc.ConvergenceWarning) as caught:
        result = sample(
            lambda p: standard_normal(p["a"]) + term(p["b"]),
            {"a": 0.0, "b": 1.0},
            constraints={"b": constraint},
            max_gradients=200_000,
        )
    assert not result.converged
    assert str(caught[0].message).startswith("b ") and "improper" in str(caught[0].message)


@pytest.mark.parametrize(
    ("log_prob", "size"),
    [
        (standard_normal, 1000),
        (lambda x: -x.cosh().log().sum(), 1000),
        (lambda x: StudentT(3.0).log_prob(x).sum(), 5),
    ],
    ids=["normal", "exponential tails", "heavy tails"],
)
def test_healthy_targets_raise_no_alarm(log_prob, size):
    result = sample(log_prob, torch.zeros(size))
    assert result.converged and result.warnings == []


def test_warmup_gives_up_early_on_chains_in_separate_modes():
    with pytest.warns(torchmc.ConvergenceWarning, match="chains disagree"):
        result = sample(lambda x: -((x.abs() - 1) * 20).square().sum(), torch.zeros(2), draws=100, thin=4)
    assert "separate modes" in result.choices["kernel"]
