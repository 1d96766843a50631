"""The masked state machine against a recursive no-U-turn sampler, given the same coin tosses."""

import torch

from torchmc import WALNUTS
from torchmc.kernels import Noise, Tuning
from torchmc_flows import Point

SCALES = torch.tensor([0.5, 1.0, 3.0], dtype=torch.float64)
STEP, DEPTH = 0.3, 6


def normal(x):
    return Point(x, -(x / SCALES).square().sum(-1) / 2, -x / SCALES**2)


def turned(earlier, later):
    span = later[0] - earlier[0]
    return span @ earlier[1] < 0 or span @ later[1] < 0


def block_turned(block):
    half = len(block) // 2
    return turned(block[0], block[-1]) or turned(block[0], block[half]) or turned(block[half - 1], block[-1])


def orbit_length(position, momentum, coins):
    """The leapfrog steps taken; the coin at the tick that completes a subtree sets the next side."""
    orbit, ticks = [(position, momentum)], 0
    for depth in range(DEPTH):
        for leaves in range(1, 2**depth + 1):
            x, p = orbit[-1]
            p = p + STEP / 2 * normal(x).gradient
            x = x + STEP * p
            orbit.append((x, p + STEP / 2 * normal(x).gradient))
            ticks += 1
            if any(leaves % 2**r == 0 and block_turned(orbit[-(2**r) :]) for r in range(1, depth + 1)):
                return ticks
        if block_turned(orbit):
            return ticks
        if coins[ticks - 1] < 0.5:
            orbit = [(x, -p) for x, p in reversed(orbit)]
    return ticks


def test_each_chain_builds_the_orbit_that_a_scalar_sampler_would(generator):
    chains, kernel = 60, WALNUTS(dynamics="gaussian", levels=1, depth=DEPTH)
    position, momentum = torch.randn(2, chains, 3, generator=generator, dtype=torch.float64)
    uniforms = torch.rand(2**DEPTH, 4, chains, generator=generator, dtype=torch.float64)
    uniforms[:, 0] = 0.5  # No jitter.
    tuning = Tuning(*torch.tensor([STEP, 1.0], dtype=torch.float64))
    state, finished = kernel.start(normal(position * SCALES), tuning, Noise(momentum, uniforms[0])), []
    for uniform in uniforms:
        state, report = kernel.tick(state, normal, tuning, Noise(momentum, uniform))
        finished.append(report.finished)
    lengths = (torch.stack(finished).long().argmax(0) + 1).tolist()
    assert lengths == [
        orbit_length(position[c] * SCALES, momentum[c], uniforms[:, 3, c]) for c in range(chains)
    ]
    assert len(set(lengths)) > 3, "chains must not wait for each other"
