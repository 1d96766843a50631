import math

import pytest
import torch

from tests.exact import Exact
from torchmc.adaptation.fisher import Evidence, columns_for, fit_linear
from torchmc.adaptation.hierarchy import build_flow, learn_hierarchy
from torchmc.adaptation.step_size import StepAdam
from torchmc.warmup.stragglers import stragglers
from torchmc_flows import Linear, Point, to_latent


def fitted(points, rounds=1):
    origin = torch.zeros_like(points.position[0, 0])
    linear = Linear.diagonal(origin, origin + 1, columns_for(len(origin)))
    for _ in range(rounds):
        linear = fit_linear(points, torch.ones(len(points.position), dtype=torch.float64), linear)
    return linear


def normal_points(root, noise):
    """Points `noise @ root`, of the normal whose covariance is `root.T @ root`."""
    return Point(noise @ root, -noise.square().sum(-1) / 2, -noise @ root.inverse().T)


def misfit(bijection, points):
    latent = to_latent(bijection, points)
    return float((latent.position + latent.gradient).square().sum(-1).mean())


@pytest.mark.parametrize("seed", range(4))
def test_a_normal_is_whitened_exactly_from_few_points_out_of_equilibrium(seed):
    generator = torch.Generator().manual_seed(seed)
    root = torch.randn(6, 6, generator=generator, dtype=torch.float64) * torch.logspace(-3, 2, 6)
    noise = torch.randn(2, 2, 16, 6, generator=generator, dtype=torch.float64)
    linear = fitted(normal_points(root, 5 * noise[0]))
    assert linear.rank == 6
    assert misfit(linear, normal_points(root, noise[1])) < 1e-6


def test_dominant_directions_get_a_low_rank_map_and_independent_coordinates_none(generator):
    size = 400
    directions = torch.linalg.qr(torch.randn(size, 3, generator=generator, dtype=torch.float64)).Q
    noise = torch.randn(2, 40, 16, size, generator=generator, dtype=torch.float64)
    scales = torch.logspace(-2, 2, size, dtype=torch.float64).diag()
    assert fitted(normal_points(scales, noise[0])).rank == 0
    root = (torch.eye(size) + 30 * directions @ directions.T) @ scales
    linear = fitted(normal_points(root, noise[0]), rounds=8)
    assert (linear.stretch > 10).sum() == 3
    assert misfit(linear, normal_points(root, noise[1])) < 1


def test_wide_directions_are_found_from_far_fewer_points_than_dimensions(generator):
    directions = torch.linalg.qr(torch.randn(5000, 3, generator=generator, dtype=torch.float64)).Q
    noise = torch.randn(10, 16, 5000, generator=generator, dtype=torch.float64)
    along = noise @ directions @ directions.T
    linear = fitted(Point(noise + 9 * along, noise[..., 0], 0.9 * along - noise), rounds=8)
    torch.testing.assert_close(linear.stretch[:3], torch.full((3,), 10.0).double(), rtol=0.02, atol=0)
    assert torch.linalg.svdvals(directions.T @ linear.basis[:, :3]).min() > 0.999


@pytest.mark.parametrize("value", [0.0, math.nan, math.inf])
def test_degenerate_evidence_keeps_a_usable_map(value):
    flat = torch.full((4, 16, 3), value, dtype=torch.float64)
    linear = fitted(Point(flat, flat[..., 0], flat))
    torch.testing.assert_close(linear.forward(torch.ones(3).double())[0], torch.ones(3).double())


def test_evidence_forgets_the_older_half_smoothly():
    evidence = Evidence()
    for start in range(0, 20, 4):
        ticks = torch.arange(start + 1.0, start + 5).view(4, 1, 1)
        evidence.add(Point(ticks, ticks[..., 0], ticks), 4)
    points, weights = evidence.recent(100)
    assert points.position.flatten().tolist() == list(range(20, 10, -1))
    assert weights.tolist() == list(range(10, 0, -1))


@pytest.mark.parametrize("step", [1e-3, 0.4, 100.0])
def test_adam_finds_the_step_from_far_away(step):
    adam = StepAdam()
    for _ in range(60):
        step = adam.update(step, math.exp(-(step**3)), goal=0.8)
    assert step == pytest.approx((-math.log(0.8)) ** (1 / 3), rel=0.03)


@pytest.mark.parametrize("effects", [6, 1500])
def test_a_shuffled_hierarchy_is_recovered_and_stays_exact_deep_in_its_neck(effects, generator):
    size = effects + 2
    shuffle = torch.randperm(size, generator=generator)

    def log_prob(x):
        x = x[..., shuffle]
        mean, log_scale, effect = x[..., :1], x[..., 1:2], x[..., 2:]
        terms = ((effect - mean) / log_scale.exp()).square() / 2 + log_scale
        return -terms.sum(-1) - x[..., :2].square().sum(-1) / 2

    def points(lowest):
        z = torch.randn(300, size, generator=generator, dtype=torch.float64)
        z[:, 1] = lowest + z[:, 1].abs()
        z[:, 2:] = z[:, :1] + z[:, 1:2].exp() * z[:, 2:]
        return Exact(log_prob, None, None)(z[:, shuffle.argsort()])

    seen = points(lowest=-0.5)
    hierarchy = learn_hierarchy(seen)
    (level,) = hierarchy.levels
    assert sorted(level.children.tolist()) == sorted(shuffle[2:].tolist())
    assert misfit(build_flow(hierarchy, seen, seen.position), points(lowest=-5)) < 0.01


def chains_in_modes(generator, depth, width):
    """Twelve chains in a standard normal, and four in a mode lower by `depth` and `width` times as wide."""
    noise = torch.randn(50, 16, 10, generator=generator, dtype=torch.float64)
    other = (torch.arange(16) >= 12).double()
    scale = width ** other[:, None]
    return Point(noise * scale, -noise.square().sum(-1) / 2 - depth * other, -noise / scale)


def test_only_chains_in_a_mode_without_mass_are_stragglers(generator):
    assert stragglers(chains_in_modes(generator, depth=200, width=1.0)).tolist() == [False] * 12 + [True] * 4
    as_heavy = chains_in_modes(generator, depth=10 * math.log(1e3), width=1e3)
    assert not stragglers(as_heavy).any()
