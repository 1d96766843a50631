"""Kernels that propose, and then accept or stay, all in one tick."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from torchmc.kernels.base import Kernel, Noise, Report, Tuning, positive, select
from torchmc_flows import Point, Target

_WALK_SCALE = 2.38  # Over the root of the dimension, the best for a standard normal.
_LEAP_SHARE = 0.1
_SMUDGE = 1e-3


class Resting(NamedTuple):
    """The state of a kernel that carries nothing from one transition to the next."""

    point: Point


class Metropolis(Kernel):
    """Metropolis-Hastings. `noise.uniform[0]` is for `accept`, and the rest of the noise for `propose`."""

    uniforms: ClassVar[int] = 1
    divergence: ClassVar[float] = math.inf  # A log ratio under minus this counts as one.

    @abstractmethod
    def propose(
        self, point: Point, target: Target, step: Tensor, noise: Noise
    ) -> tuple[Point, Tensor | float]:
        """The proposal, and `log q(back) - log q(forth)`. `step` is `[chain, 1]` or `[1, 1]`."""

    def accept(self, log_ratio: Tensor, noise: Noise) -> Tensor:
        return noise.uniform[0].log() < log_ratio

    def moving(self, noise: Noise) -> Tensor:
        """Marks the chains that make a transition in this tick."""
        return noise.uniform[0] >= 0

    def start(self, point: Point, tuning: Tuning, noise: Noise) -> Resting:
        return Resting(point)

    def tick(self, state: Resting, target: Target, tuning: Tuning, noise: Noise) -> tuple[Resting, Report]:
        proposal, correction = self.propose(state.point, target, tuning.step.view(-1, 1), noise)
        log_ratio = proposal.log_density - state.point.log_density + correction
        finite, moving = log_ratio.abs() < math.inf, self.moving(noise)
        log_ratio = log_ratio.where(finite, -math.inf)
        report = Report.plain(moving, log_ratio.clamp_max(0).exp(), blocked=~finite)
        report = report._replace(diverged=moving & finite & (log_ratio < -self.divergence))
        return Resting(select(moving & self.accept(log_ratio, noise), proposal, state.point)), report


@dataclass(frozen=True)
class RandomWalk(Metropolis):
    """Random-walk Metropolis with normal steps.

    Args:
        scale: Their standard deviation in the preconditioned space; tuned by default.
    """

    scale: float | None = None

    def __post_init__(self) -> None:
        if self.scale is not None:
            positive("scale", self.scale)

    @property
    def uses_step(self) -> bool:
        return self.scale is None

    def first_step(self, dimension: int, misfit: float) -> float:
        return 1.0

    def acceptance_goal(self, step: float, coherence: float) -> float:
        return 0.28

    def propose(self, point: Point, target: Target, step: Tensor, noise: Noise) -> tuple[Point, float]:
        scale = self.scale or step * _WALK_SCALE / point.position.shape[1] ** 0.5
        return target(point.position + scale * noise.normal), 0.0


@dataclass(frozen=True)
class DifferentialEvolution(RandomWalk):
    """A step along the difference between two other chains; one in ten takes all of it, to cross modes.

    In each tick, half of the chains move and take their partners from the half that rests. It needs four
    chains or more, and mixes well with twice as many as there are dimensions.

    Args:
        scale: The share of the difference that an ordinary step takes; tuned by default.
    """

    uniforms: ClassVar[int] = 5

    def start(self, point: Point, tuning: Tuning, noise: Noise) -> Resting:
        if len(point.position) < 4:
            raise ValueError(f"DifferentialEvolution needs 4 chains or more; got {len(point.position)}.")
        return Resting(point)

    def _resting_parity(self, noise: Noise) -> Tensor:
        return (noise.uniform[1, :1] < 0.5).long()

    def moving(self, noise: Noise) -> Tensor:
        return torch.arange(noise.uniform.shape[1], device=noise.uniform.device) % 2 != self._resting_parity(
            noise
        )

    def propose(self, point: Point, target: Target, step: Tensor, noise: Noise) -> tuple[Point, float]:
        position, (count, size) = point.position, point.position.shape
        half = count // 2
        first = (noise.uniform[2] * half).long() % half
        second = (first + 1 + (noise.uniform[3] * (half - 1)).long() % (half - 1)) % half
        a, b = (position[2 * partner + self._resting_parity(noise)] for partner in (first, second))
        share = self.scale or step * _WALK_SCALE / (2 * size) ** 0.5
        jump = torch.where(noise.uniform[4, :, None] < _LEAP_SHARE, a - b, share * (a - b))
        return target(position + jump + _SMUDGE * noise.normal), 0.0
