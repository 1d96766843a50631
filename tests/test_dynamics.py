import math

import pytest
import torch

from tests.exact import SKEWED
from torchmc.dynamics import DYNAMICS, Phase
from torchmc_flows import Point


def integrate(dynamics, phase, target, step, steps):
    error, step = 0, torch.full((len(phase.momentum),), step, dtype=torch.float64)
    for _ in range(steps):
        phase, more = DYNAMICS[dynamics].leapfrog(phase, target, step)
        error = error + more
    return phase, error


def start(dynamics, target, generator):
    position, normal = torch.randn(2, 50, 4, generator=generator, dtype=torch.float64)
    return Phase(target(position / 2), DYNAMICS[dynamics].draw(normal))


@pytest.mark.parametrize("dynamics", DYNAMICS)
def test_the_leapfrog_is_reversible_and_of_second_order(dynamics, generator):
    origin = start(dynamics, SKEWED, generator)
    end, coarse = integrate(dynamics, origin, SKEWED, 0.05, 10)
    back, undone = integrate(dynamics, end.reversed(), SKEWED, 0.05, 10)
    torch.testing.assert_close((back.reversed(), undone), (origin, -coarse))
    _, fine = integrate(dynamics, origin, SKEWED, 0.025, 20)
    assert coarse.norm() / fine.norm() == pytest.approx(4, rel=0.02)


def test_harmonic_dynamics_solve_a_standard_normal_exactly(generator):
    def normal(x):
        return Point(x, -x.square().sum(-1) / 2, -x)

    origin = start("harmonic", normal, generator)
    end, error = integrate("harmonic", origin, normal, math.pi / 2, 1)
    torch.testing.assert_close((end.point.position, error), (origin.momentum, 0 * error))


@pytest.mark.parametrize("distance", [1e-4, 0.3, 5.0])
def test_the_isokinetic_kick_matches_its_textbook_form(distance, generator):
    gradient, normal = torch.randn(2, 20, 6, generator=generator, dtype=torch.float64)
    velocity, force = normal / normal.norm(dim=-1, keepdim=True), gradient.norm(dim=-1, keepdim=True)
    uphill, rapidity = gradient / force, distance * force / 5
    cosine = (uphill * velocity).sum(-1, keepdim=True)
    scale = rapidity.cosh() + cosine * rapidity.sinh()
    expected = (velocity + (rapidity.sinh() + cosine * (rapidity.cosh() - 1)) * uphill) / scale
    kicked = DYNAMICS["isokinetic"].kick(velocity, gradient, distance)
    torch.testing.assert_close(kicked, (expected, 5 * scale.log().squeeze(-1)))


def test_a_zero_gradient_leaves_the_isokinetic_velocity_alone():
    velocity = torch.tensor([[0.6, 0.8]])
    kicked = DYNAMICS["isokinetic"].kick(velocity, torch.zeros(1, 2), 1.0)
    torch.testing.assert_close(kicked, (velocity, torch.zeros(1)))
