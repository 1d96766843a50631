"""Chains started at exact draws must still be exact draws after some transitions."""

from dataclasses import dataclass

import pytest
import torch

from tests.exact import FUNNEL, SKEWED, WALLED, error_after_transitions
from torchmc import GHMC, WALNUTS
from torchmc.dynamics import DYNAMICS, Isokinetic
from torchmc_flows import IAF

# Each run looks at 14 statistics; over all runs here, chance passes this once in a thousand.
LIMIT = 4.9


def small(kind, **options):
    """Few levels keep the slowest chain short, and make exhausted refinement common."""
    return kind(levels=4, **options, **({"depth": 3} if issubclass(kind, WALNUTS) else {}))


@pytest.mark.parametrize("flow", [False, True], ids=["plain", "flow"])
@pytest.mark.parametrize("exact", [FUNNEL, SKEWED], ids=["funnel", "skewed"])
@pytest.mark.parametrize("dynamics", DYNAMICS)
@pytest.mark.parametrize("kind", [GHMC, WALNUTS])
def test_kernels_keep_exact_draws(kind, dynamics, exact, flow):
    assert error_after_transitions(small(kind, dynamics=dynamics), exact, flow) < LIMIT


@pytest.mark.parametrize("kind", [GHMC, WALNUTS])
def test_a_wall_of_nans_keeps_exact_draws(kind):
    assert error_after_transitions(small(kind), WALLED, step=0.5) < LIMIT


@pytest.mark.parametrize("dynamics", DYNAMICS)
@pytest.mark.parametrize("kind", [GHMC, WALNUTS], ids=["ghost terms", "reversibility check"])
def test_dropping_the_backward_check_is_caught(kind, dynamics):
    @dataclass(frozen=True)
    class Unchecked(kind):
        def needs_check(self, level):
            return torch.zeros_like(level, dtype=torch.bool)

    options = {"chains": 30_000, "step": 2.0}
    assert error_after_transitions(small(kind, dynamics=dynamics), FUNNEL, **options) < LIMIT
    assert error_after_transitions(small(Unchecked, dynamics=dynamics), FUNNEL, **options) > LIMIT


@pytest.mark.parametrize("kind", [GHMC, WALNUTS])
def test_dropping_the_flows_jacobian_is_caught(kind, monkeypatch):
    forward = IAF.forward
    monkeypatch.setattr(IAF, "forward", lambda iaf, y: (forward(iaf, y)[0], y.new_zeros(())))
    assert error_after_transitions(small(kind), SKEWED, flow=True, chains=30_000) > LIMIT


@pytest.mark.parametrize("kind", [GHMC, WALNUTS])
def test_dropping_the_isokinetic_jacobian_is_caught(kind, monkeypatch):
    kick = Isokinetic.kick
    monkeypatch.setattr(Isokinetic, "kick", lambda *args: (kick(*args)[0], 0))
    assert error_after_transitions(small(kind, dynamics="isokinetic"), SKEWED) > LIMIT


def test_dropping_the_slice_rescaling_is_caught(monkeypatch):
    options = {"chains": 200_000, "transitions": 30, "step": 1.0}
    kernel = GHMC(dynamics="gaussian", levels=1)
    assert error_after_transitions(kernel, SKEWED, **options) < LIMIT
    monkeypatch.setattr(GHMC, "rescaled", lambda self, slice, error: slice)
    assert error_after_transitions(kernel, SKEWED, **options) > LIMIT
