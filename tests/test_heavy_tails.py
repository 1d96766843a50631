"""Polynomial tails: the maps, and default runs."""

import math

import pytest
import torch
from scipy import stats
from torch.distributions import Cauchy, Normal, StudentT

import torchmc
from benchmarks.heavy_tails import FREEDOMS, KINDS, SIZES, student_run
from tests.checks import assert_mean, sample
from tests.exact import SIZE, Exact, error_after_transitions, random_linear
from tests.test_invariance import LIMIT, small
from torchmc import GHMC, WALNUTS
from torchmc.adaptation.tail_maps import student_radial
from torchmc.diagnostics.mixing import mixing
from torchmc_flows import Composed, Point, Radial, Tails, to_latent

CAUCHY_99 = 63.657
CAUCHY = Exact(
    lambda x: -torch.log1p(x.square()).sum(-1),
    lambda z: (torch.pi * (torch.special.ndtr(z) - 0.5)).tan(),
    lambda x: torch.special.ndtri(x.atan() / torch.pi + 0.5),
)


def tail_map(kind, generator, size=SIZE):
    """Fitted to nothing."""
    if kind is Radial:
        return student_radial(torch.arange(size) > 0, 1.5)
    noise = torch.rand(4, size, generator=generator, dtype=torch.float64)
    return Tails(noise[0], 0.5 + noise[1], noise[2] / 2, noise[3] * (torch.arange(size) > 0))


@pytest.mark.parametrize("size", [3, 60])
@pytest.mark.parametrize("kind", [Tails, Radial])
def test_maps_invert_and_have_autograds_determinant(kind, size, generator):
    tails = tail_map(kind, generator, size)
    latent = (
        torch.randn(40, size, generator=generator, dtype=torch.float64) * torch.linspace(0, 1.8, 40)[:, None]
    )
    position, log_det = tails.forward(latent)
    torch.testing.assert_close(tails.inverse(position), (latent, -log_det))
    forth = torch.vmap(torch.func.jacrev(lambda y: tails.forward(y)[0]))(latent)
    back = torch.vmap(torch.func.jacrev(lambda x: tails.inverse(x)[0]))(position)
    torch.testing.assert_close((forth.slogdet()[1], back.slogdet()[1]), (log_det, -log_det))


def test_the_residual_is_the_latent_score_plus_the_position(generator):
    tails, point = tail_map(Tails, generator), Point(*torch.randn(3, 9, SIZE, generator=generator).double())
    latent = to_latent(tails, point._replace(log_density=point.log_density[:, 0]))
    torch.testing.assert_close(
        tails.residual(point.position, point.gradient), latent.position + latent.gradient
    )


@pytest.mark.parametrize("kernel", [GHMC, WALNUTS])
@pytest.mark.parametrize("kind", [Tails, Radial])
def test_kernels_keep_exact_draws_only_with_the_jacobian(kind, kernel, generator, monkeypatch):
    geometry, forward = Composed(random_linear(SIZE, generator), tail_map(kind, generator)), kind.forward
    assert error_after_transitions(small(kernel), CAUCHY, geometry) < LIMIT
    monkeypatch.setattr(kind, "forward", lambda tails, y: (forward(tails, y)[0], y.new_zeros(())))
    assert error_after_transitions(small(kernel), CAUCHY, geometry) > LIMIT


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("freedom", FREEDOMS)
@pytest.mark.parametrize("kind", KINDS)
def test_default_runs_have_the_right_mass_in_the_tail(kind, freedom, size):
    result, error = student_run(kind, freedom, size, seed=0, dtype=torch.float32)
    assert result.converged and abs(error) < 4


@pytest.mark.parametrize(("centre", "scale"), [(1e3, 1.0), (0.0, 1e-4), (0.0, 1e4)])
def test_the_start_may_be_far_out_in_a_tail_or_deep_in_the_peak(centre, scale):
    draws = sample(lambda x: Cauchy(centre, scale).log_prob(x).sum(), torch.zeros(5)).draws
    assert_mean(((draws - centre).abs() > CAUCHY_99 * scale).double().mean(-1), 0.01)


def test_a_tail_map_composes_with_a_flow_and_is_saved():
    def log_prob(x):
        funnel = Normal(0, 3).log_prob(x[1]) + Normal(0, (x[1] / 2).exp()).log_prob(x[2:]).sum()
        return StudentT(1.5).log_prob(x[0]) + funnel

    first, second = (torchmc.Sampler(log_prob, torch.zeros(8), seed=0, progress=False) for _ in "12")
    first.warmup()
    second.load_state_dict(first.state_dict())
    result = second.run(ess=4000)
    assert result.choices["tail map"].startswith("coordinate-wise") and result.choices["flow"].startswith(
        "IAF"
    )
    assert_mean(result.draws[..., 0] > stats.t.ppf(0.98, 1.5), 0.02)
    assert_mean(result.draws[..., 1] < -4.935, 0.05)


def test_light_tails_get_no_map():
    assert sample(lambda x: (x - x.exp()).sum(), torch.zeros(3)).choices["tail map"].startswith("none")


def test_one_huge_draw_cannot_hide_a_slow_spread(generator):
    scales = torch.logspace(-0.5, 0.5, 8, dtype=torch.float64)[:, None]
    series = torch.randn(1, 8, 500, generator=generator, dtype=torch.float64) * scales
    series[0, 0, 0] = 1e9
    assert mixing(series).spread < 100


def test_a_density_may_overflow_far_from_its_mass():
    def log_prob(x):
        rate = math.exp(x)  # Raises beyond 709.
        return float(x) - rate, 1 - rate

    with pytest.warns(torchmc.PerformanceWarning):
        assert_mean(sample(log_prob, 0.0, with_gradient=True, chains=4, flow=True).draws.exp(), 1)
