"""Adjusted steps on a target near the standard normal, which may change from one step to the next."""

import math
from typing import Any

import torch
from torch import Tensor

from torchmc.kernels import GHMC, Noise, Report, Tuning
from torchmc.kernels.ghmc import GHMCState
from torchmc_flows import Point, Target

# One level makes every tick a whole transition, so that stopping at a fixed tick favours no place.
KERNEL = GHMC(levels=1)
_COHERENCE = 2.0


def _tuning(step: Tensor) -> Tuning:
    return Tuning(step, step.new_tensor(_COHERENCE))


class Mover:
    """Chains `[row, d]` that start at `point`."""

    def __init__(self, point: Point, generator: torch.Generator | None) -> None:
        self._generator = generator
        self.state: GHMCState = KERNEL.start(point, _tuning(point.position.new_ones(())), self._noise(point))
        self._jitter = self.state.step

    def tick(self, target: Target, step: Tensor) -> Report:
        """One transition, with one step size or one for each row."""
        # The kernel drew this step at the end of the last transition, around the size given then.
        state = self.state._replace(step=self._jitter * step)
        self.state, report = KERNEL.tick(state, target, _tuning(step), self._noise(state.point))
        self._jitter = self.state.step / step
        return report

    def _noise(self, point: Point) -> Noise:
        like = point.position
        source: dict[str, Any] = {"generator": self._generator, "dtype": like.dtype, "device": like.device}
        return Noise(torch.randn(like.shape, **source), torch.rand(KERNEL.uniforms, len(like), **source))


def standard_log_density(latent: Tensor) -> Tensor:
    return (latent.square().sum(-1) + latent.shape[-1] * math.log(2 * math.pi)) / -2


def tempered(point: Point, power: float) -> Point:
    """The point under the standard normal times the `power` of the target's ratio to it."""
    latent, log_density, gradient = point
    base = standard_log_density(latent)
    return Point(latent, base + power * (log_density - base), power * (gradient + latent) - latent)


def tempered_target(target: Target, power: float) -> Target:
    return lambda latent: tempered(target(latent), power)
