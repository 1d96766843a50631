"""Every workflow on each device that is present, and on a simulation of Apple's."""

import math

import pytest
import torch
import zuko
from torch import nn
from torch.distributions import Cauchy, Chi2, Gamma, HalfCauchy, InverseGamma, Normal, constraints

import torchmc
from tests.checks import (
    EFFECTS,
    ERRORS,
    SCHOOLS_LOG_TAU_TAILS,
    assert_mean,
    assert_moments,
    sample,
    standard_normal,
)
from tests.exact import FUNNEL, error_after_transitions
from tests.simulated import apple_silicon
from tests.test_invariance import LIMIT, small
from tests.test_kernels import KERNELS
from torchmc.model.guard import Guard


def test_a_hierarchy_with_a_flow(device, tmp_path):
    effects, errors = EFFECTS.to(device), ERRORS.to(device)

    def log_prob(p):
        schools = Normal(p["mu"], p["tau"]).log_prob(p["theta"]) + Normal(p["theta"], errors).log_prob(
            effects
        )
        return Normal(0, 5).log_prob(p["mu"]) + HalfCauchy(5).log_prob(p["tau"]) + schools.sum()

    init = {"theta": torch.zeros(8, device=device), "mu": 0.0, "tau": 1.0}
    result = sample(log_prob, init, constraints={"tau": constraints.positive}, checkpoint=tmp_path / "run.pt")
    assert result.draws["tau"].device.type == device.type and result.choices["flow"].startswith("IAF")
    assert_mean(result.draws["tau"].log() < SCHOOLS_LOG_TAU_TAILS[0], 0.05)
    assert abs(result.summary()["mu"]["mean"] - 4.4) < 0.5 and result.to_arviz().posterior["mu"].size > 1000
    assert_mean(result.map(lambda p: p["mu"] / 4.4), 1)


def test_a_density_may_visit_the_host(device):
    scales = torch.ones(2, device="cpu")
    result = sample(
        lambda x: standard_normal(x.cpu() / scales).to(device), torch.zeros(2, device=device), compile=False
    )
    assert_moments(result.draws, 0, 1)


@pytest.mark.parametrize("prior", [Gamma(2, 1), HalfCauchy(5), InverseGamma(3, 2), Chi2(3)], ids=repr)
def test_a_prior_of_python_numbers_neither_moves_nor_rounds_its_value(device, prior):
    x = torch.tensor(1.5, device=device, dtype=torch.float32 if device.type == "mps" else torch.float64)
    with Guard():
        term = prior.log_prob(x)
    assert (term.device, term.dtype) == (x.device, x.dtype)
    assert float(term) == pytest.approx(float(prior.log_prob(x.cpu())), rel=1e-5)


@pytest.mark.parametrize("joint", [False, True])
def test_heavy_tails(device, joint):
    def log_prob(x):
        return -2.5 * torch.log1p(x.square().sum()) if joint else Cauchy(0, 1).log_prob(x).sum()

    result = sample(log_prob, torch.zeros(4, device=device), store_on="cpu")
    assert result.draws.device.type == "cpu"
    assert_mean(result.draws.abs() > 1, 0.5)


@pytest.mark.parametrize("name", ["mixture", "softabs", "tempering"])
def test_other_kernels(device, name):
    result = sample(
        standard_normal, torch.zeros(2, device=device), kernel=KERNELS[name], tune=100, chains=128
    )
    assert_moments(result.draws, 0, 1)


def test_a_zuko_flow(device, monkeypatch):
    monkeypatch.setattr("torchmc.adaptation.elbo._ELBO_STEPS", 30)
    with torch.device("cpu"):
        flow = zuko.flows.MAF(2, transforms=1, hidden_features=[8], activation=nn.ELU)
    assert_moments(sample(standard_normal, torch.zeros(2, device=device), flow=flow).draws, 0, 1)


@pytest.mark.parametrize("observed", [False, True])
def test_steps_states_and_observations(device, observed):
    def sampler():
        rows = torch.zeros(3, device=device) if observed else None
        return torchmc.Sampler(
            lambda x, *shifts: standard_normal(x - sum(shifts)),
            torch.zeros(2, device=device),
            args=shifts[0],
            observations=rows,
            seed=0,
            progress=False,
        )

    shifts = torch.linspace(0, 1, 20, device=device)
    first, second = sampler(), sampler()
    assert all(first.step(shift).device.type == device.type for shift in shifts)
    second.load_state_dict(first.state_dict())
    torch.testing.assert_close(first.step().cpu(), second.step(shifts[-1]).cpu())
    assert_moments(second.run().draws, 1, 1)


def test_a_module_sets_the_device(device):
    network, x = nn.Linear(1, 1, bias=False).to(device), torch.ones(3, 1, device=device)
    posterior = torchmc.ModulePosterior(network, lambda output: Normal(output, 1), Normal(0, 1))
    result = posterior.sample(x, 4 * x, seed=0, progress=False)
    assert_moments(result.draws["weight"], 3, 0.25)
    assert posterior.predict(result, x).device.type == device.type


def test_separate_modes(device):
    def log_prob(x):
        return torch.logaddexp(Normal(8, 0.5).log_prob(x).sum(), (x - x.exp()).sum() + 1)

    start = Normal(torch.zeros(2, device=device), 8)
    result = torchmc.sample_smc(log_prob, start, particles=1024, seed=0, progress=False)
    assert result.draws.device.type == device.type and abs(result.log_evidence - math.log(1 + math.e)) < 0.1
    assert_mean(result.draws[..., 0] > 4, 1 / (1 + math.e))


def test_amortized_refinement(device):
    with torch.device("cpu"):
        neutra = torchmc.NeuTra(nn.Identity(), 2, 2)
    x = torch.ones(4, 2, device=device)

    def log_joint(z, x):
        return (Normal(0, 1).log_prob(z) + Normal(z, 1).log_prob(x)).sum(-1)

    neutra.to(device).loss(log_joint, x).backward()
    estimate = neutra.log_likelihood(log_joint, x, chains=64, stages=20).mean()
    assert abs(estimate + 0.5 + math.log(4 * math.pi)) < 0.3


@pytest.mark.parametrize("kind", [torchmc.GHMC, torchmc.WALNUTS])
def test_kernels_keep_exact_draws_in_float32(device, kind):
    assert (
        error_after_transitions(small(kind), FUNNEL, flow=True, like=torch.zeros((), device=device)) < LIMIT
    )


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x.double(),
        lambda x: torch.linalg.eigh(x),
        lambda x: torch.special.ndtri(x),
        lambda x: x + torch.ones(2),
        lambda x: x.numpy(),
        lambda x: torch.logical_and(torch.tensor(True), x > 0),
        lambda x: torch.ones(2)[x[0].long()],
        lambda x: torch.rand(2, generator=torch.Generator(), device=x.device),
    ],
)
def test_the_simulation_refuses_what_apples_device_would(fault):
    with apple_silicon() as device, pytest.raises((TypeError, RuntimeError), match=r"(?i)mps"):
        fault(torch.eye(2, device=device))
