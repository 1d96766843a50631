"""The composable and local kernels: invariance from exact draws, and use through `sample`."""

from dataclasses import dataclass

import pytest
import torch

import torchmc
from tests.checks import assert_moments, sample, standard_normal
from tests.exact import FUNNEL, SKEWED, WALLED, error_after_transitions
from tests.test_documentation import ROOT, source
from tests.test_invariance import LIMIT
from torchmc import GHMC, HMC, WALNUTS, DifferentialEvolution, Langevin, Mixture, RandomWalk, SoftAbsHMC


def stein_matrix(x):
    return (torch.outer(x, x) + 3 * torch.eye(len(x))) / 2


KERNELS = {
    "walk": RandomWalk(),
    "fixed walk": RandomWalk(0.7),
    "evolution": DifferentialEvolution(),
    "hmc": HMC(3),
    "barker": HMC(3, "barker"),
    "softabs": SoftAbsHMC(),
    "mala": Langevin(),
    "tempering": Langevin("tempering"),
    "student": Langevin("student"),
    "own scalar": Langevin(lambda x: 1 + x[0].square() / 4),
    "own diagonal": Langevin(lambda x: 1 + x.square() / 4),
    "own matrix": Langevin(stein_matrix),
    "mixture": Mixture(
        [GHMC(levels=3), WALNUTS(levels=2, depth=2), RandomWalk(1.0), DifferentialEvolution()]
    ),
    "nested": Mixture([Mixture([RandomWalk(), Langevin()]), HMC(2)], [2, 1]),
}
LONG = {"transitions": 10, "step": 0.6}


@pytest.mark.parametrize("exact", [FUNNEL, SKEWED, WALLED], ids=["funnel", "skewed", "walled"])
@pytest.mark.parametrize("name", KERNELS)
def test_kernels_keep_exact_draws(name, exact):
    step = 0.25 if exact is WALLED else 0.6  # Longer paths all meet the wall.
    assert error_after_transitions(KERNELS[name], exact, transitions=10, step=step) < LIMIT


@pytest.mark.parametrize("name", ["tempering", "student", "own matrix"])
def test_dropping_langevins_determinants_is_caught(name, monkeypatch):
    monkeypatch.setattr(Langevin, "log_determinant", lambda self, root: 0)
    assert error_after_transitions(KERNELS[name], SKEWED, **LONG) > LIMIT


def test_dropping_the_density_of_the_mass_is_caught(monkeypatch):
    monkeypatch.setattr(SoftAbsHMC, "log_mass_density", lambda self, values, *_: 0 * values[:, 0])
    assert error_after_transitions(KERNELS["softabs"], SKEWED, **LONG) > LIMIT


@pytest.mark.parametrize("name", ["hmc", "barker", "mala"])
def test_dropping_the_hastings_correction_is_caught(name, monkeypatch):
    kind = type(KERNELS[name])
    propose = kind.propose
    monkeypatch.setattr(kind, "propose", lambda *args: (propose(*args)[0], 0))
    assert error_after_transitions(KERNELS[name], SKEWED, **LONG) > LIMIT


@pytest.mark.parametrize("name", ["walk", "evolution"])
def test_dropping_the_acceptance_test_is_caught(name, monkeypatch):
    monkeypatch.setattr(RandomWalk, "accept", lambda self, log_ratio, noise: log_ratio > -5)
    assert error_after_transitions(KERNELS[name], SKEWED, **LONG) > LIMIT


def test_a_choice_of_kernel_by_position_is_caught():
    @dataclass(frozen=True)
    class Choosy(Mixture):
        def choose(self, point, uniform):
            return (point.position[:, 0] > 0).to(uniform)

    assert error_after_transitions(Choosy([RandomWalk(0.2), RandomWalk(1.0)]), FUNNEL, **LONG) > LIMIT


@pytest.mark.parametrize("name", KERNELS)
def test_each_kernel_samples_and_counts_its_gradients(name):
    def log_prob(x):
        rows.append(len(x) + 0 * int(x.sum() > 0))  # The branch forces real calls.
        return -((x - 1) / torch.tensor([1.0, 2.0])).square().sum(1) / 2

    rows = []
    result = sample(
        log_prob, torch.zeros(2), batched=True, kernel=KERNELS[name], tune=150, chains=128, ess=400
    )
    assert_moments(result.draws, 1, [1, 4])
    assert abs(sum(rows) - sum(result.gradient_evaluations.values())) < 10


def test_a_kernel_with_state_steps_and_resumes_in_one_dimension():
    first, second = (
        torchmc.Sampler(standard_normal, 0.0, kernel=KERNELS["mixture"], tune=50, seed=seed, progress=False)
        for seed in (0, 1)
    )
    first.warmup()
    second.load_state_dict(first.state_dict())
    assert all(torch.equal(first.step(), second.step()) for _ in range(5))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: HMC(0), "steps"),
        (lambda: HMC(acceptance="duel"), "barker"),
        (lambda: RandomWalk(-1), "scale"),
        (lambda: Langevin("stein"), "student"),
        (lambda: Langevin("tempering", power=1), "power"),
        (lambda: Langevin(lambda x: x[:1]), "diffusion must return"),
        (lambda: SoftAbsHMC(freedom=4), "dimension plus one"),
        (lambda: Mixture([HMC()], [1, 2]), "2 weights"),
        (lambda: Mixture([HMC, RandomWalk]), "kernel objects"),
        (DifferentialEvolution, "4 chains"),
    ],
)
def test_bad_kernels_are_refused(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sample(standard_normal, torch.zeros(3), kernel=build(), chains=2)


def test_the_manuals_alexander_hamiltonian_keeps_exact_draws():
    names = {"__name__": "__main__"}
    exec(source(ROOT / "docs" / "kernels.md"), names)
    assert error_after_transitions(names["alexander"], SKEWED, **LONG) < LIMIT
