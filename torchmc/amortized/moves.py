"""Fixed numbers of adjusted steps on a target near the standard normal, with no warmup."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from torchmc.adaptation.step_size import nudged
from torchmc.kernels import GHMC, Noise, Tuning
from torchmc.kernels.ghmc import GHMCState
from torchmc_flows import Point, Target

# One level makes every tick a whole transition, so that stopping at a fixed tick favours no place.
KERNEL = GHMC(levels=1)
_COHERENCE = 2.0
PILOTS = 2
_PILOT_RATE = 0.4


def _tuning(step: Tensor) -> Tuning:
    return Tuning(step, step.new_tensor(_COHERENCE))


class Mover:
    """Chains `[row, d]` that start at `point`."""

    def __init__(self, point: Point, generator: torch.Generator | None) -> None:
        self._generator = generator
        self.state: GHMCState = KERNEL.start(point, _tuning(point.position.new_ones(())), self._noise(point))
        self._jitter = self.state.step

    def tick(self, target: Target, step: Tensor) -> Tensor:
        """One transition, with one step size or one for each row. Returns each row's acceptance."""
        # The kernel drew this step at the end of the last transition, around the size given then.
        state = self.state._replace(step=self._jitter * step)
        self.state, report = KERNEL.tick(state, target, _tuning(step), self._noise(state.point))
        self._jitter = self.state.step / step
        return report.acceptance

    def _noise(self, point: Point) -> Noise:
        like = point.position
        source: dict[str, Any] = {"generator": self._generator, "dtype": like.dtype, "device": like.device}
        return Noise(torch.randn(like.shape, **source), torch.rand(KERNEL.uniforms, len(like), **source))


def standard_log_density(latent: Tensor) -> Tensor:
    return (latent.square().sum(-1) + latent.shape[-1] * math.log(2 * math.pi)) / -2


def _tempered(point: Point, power: float) -> Point:
    """The point under the standard normal times the `power` of the target's ratio to it."""
    latent, log_density, gradient = point
    base = standard_log_density(latent)
    return Point(latent, base + power * (log_density - base), power * (gradient + latent) - latent)


def anneal(target: Target, noise: Tensor, stages: int, generator: torch.Generator | None) -> Tensor:
    """Log importance weights for each observation's integral, from `noise` `[chain, observation, d]`.

    The first `PILOTS` chains set their observation's step size, and get no weight. The others stay
    unbiased, since their own past has no say in their steps.
    """
    chains, count, _ = noise.shape
    # The first stages are short, since a poor proposal changes fastest there.
    powers = [(stage / stages) ** 2 for stage in range(stages + 1)]
    mover = Mover(_tempered(target(noise.flatten(0, 1)), powers[1]), generator)
    log_weight, step = noise.new_zeros(chains * count), noise.new_ones(count)
    for before, power, after in zip(powers, powers[1:], [*powers[2:], None], strict=False):
        point = mover.state.point
        log_weight += (point.log_density - standard_log_density(point.position)) * (1 - before / power)
        if after:
            acceptance = mover.tick(functools.partial(_tempered_target, target, power), step.repeat(chains))
            step = nudged(step, acceptance.view(chains, count)[:PILOTS].mean(0), _PILOT_RATE, KERNEL)
            mover.state = mover.state._replace(point=_tempered(mover.state.point, after / power))
    return log_weight.nan_to_num(-math.inf, math.inf, -math.inf).view(chains, count)[PILOTS:]


def _tempered_target(target: Target, power: float, latent: Tensor) -> Point:
    return _tempered(target(latent), power)
