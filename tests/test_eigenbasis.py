"""Scales whose children lean on each other: time series, fields and penalised regressions."""

import io

import pytest
import torch

import torchmc
from tests.checks import assert_mean, assert_moments, sample, standard_normal
from tests.exact import Exact
from torchmc.adaptation.eigenbasis import fit_eigenbasis

DAYS = 60
ONES = torch.ones(DAYS, DAYS, dtype=torch.float64)
DIFFERENCES = ONES.tril().inverse()
SEEN = (
    torch.randn(DAYS, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    + torch.arange(DAYS) / 20
)


def local_level(x):
    """A random walk, whose log scale comes first, seen through unit noise."""
    steps = x[..., 1:] @ DIFFERENCES.T / x[..., :1].exp()
    return -((x[..., 0] + 1) ** 2 + (steps**2 + (SEEN - x[..., 1:]) ** 2).sum(-1)) / 2 - DAYS * x[..., 0]


def exact_log_scales():
    """A grid with its posterior weights, the walk being integrated out."""
    grid = torch.linspace(-6, 2, 1601, dtype=torch.float64)
    variances, axes = torch.linalg.eigh(ONES.tril() @ ONES.triu())
    total = 1 + variances * (2 * grid[:, None]).exp()
    return grid, (-((grid + 1) ** 2 + (total.log() + (SEEN @ axes) ** 2 / total).sum(1)) / 2).softmax(0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_local_level_is_right_and_cheap(dtype):
    result = sample(lambda x: local_level(x.double()), torch.zeros(DAYS + 1, dtype=dtype), ess=4000)
    grid, weights = exact_log_scales()
    low, high = grid[torch.searchsorted(weights.cumsum(0), grid.new_tensor([0.05, 0.95]))]
    drawn, mean = result.draws[..., 0], weights @ grid
    assert result.converged and sum(result.gradient_evaluations.values()) < 40_000
    assert_moments(drawn, mean, weights @ (grid - mean) ** 2)
    assert_mean(torch.stack([drawn < low, drawn > high], -1), 0.05)


def test_the_basis_makes_children_independent_at_every_scale(generator):
    noise, target = torch.randn(256, DAYS + 1, generator=generator).double(), Exact(local_level, None, None)
    scale = noise[:, :1] / 2 - 1
    basis, scales = fit_eigenbasis(
        target, target(torch.cat([scale, (scale.exp() * noise[:, 1:]).cumsum(1)], 1))
    )
    assert scales.tolist() == [0]
    torch.testing.assert_close(basis.vectors @ basis.duals, torch.eye(DAYS + 1).double())
    torch.testing.assert_close(basis.log_det, basis.vectors.slogdet().logabsdet)
    for log_scale in -4.0, 1.0:
        at = torch.full((DAYS + 1,), log_scale).double()
        hessian = (basis.vectors @ torch.autograd.functional.hessian(local_level, at) @ basis.vectors.T)[
            1:, 1:
        ]
        assert (hessian - hessian.diag().diag()).norm() < 1e-8 * hessian.norm()


def independent(x):
    return -(x[..., 0] ** 2 + (x[..., 1:] / x[..., :1].exp()).square().sum(-1)) / 2 - DAYS * x[..., 0]


def no_scale(x):
    return -x.diff().square().sum(-1) - x.square().sum(-1)


def out_of_bounds(x):
    return local_level(x) + (x.square().sum(-1) - 10).log() * (x.square().sum(-1) - 10).sqrt() / 1e3


@pytest.mark.parametrize("log_prob", [independent, no_scale, out_of_bounds])
def test_the_models_own_axes_stay_unless_a_basis_helps(log_prob, generator):
    target = Exact(log_prob, None, None)
    assert fit_eigenbasis(target, target(torch.randn(256, DAYS + 1, generator=generator).double())) is None


def test_a_rotated_flow_is_saved_and_runs_on_any_device(device):
    def log_prob(x):
        return standard_normal(torch.cat([x[:2], x[1:].diff() / x[0].exp()])) - 10 * x[0]

    def sampler():
        return torchmc.Sampler(log_prob, torch.zeros(12, device=device), chains=16, seed=0, progress=False)

    first, second, file = sampler(), sampler(), io.BytesIO()
    result = first.run()
    assert "eigenbasis" in result.choices["flow"]
    assert_moments(result.draws[..., :2], 0, 1)
    state = first.state_dict()
    if device.type == "cpu":
        torch.save(state, file)
        state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    second.load_state_dict(state)
    torch.testing.assert_close(first.step().cpu(), second.step().cpu())
