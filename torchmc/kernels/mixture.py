"""A random choice among kernels, made by each chain for each transition."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmc.kernels.base import Kernel, Noise, Report, Tuning, positive, select
from torchmc_flows import Point, Target


class MixtureState(NamedTuple):
    point: Point
    choice: Tensor
    states: tuple[Any, ...]


@dataclass(frozen=True)
class Mixture(Kernel):
    """Chains are one batch, so a tick runs every kernel on all of them and costs the sum of their gradients.

    The kernels share one tuned step size.

    Args:
        kernels: Any kernels, mixtures included.
        weights: Their chances, in any unit; equal by default.
    """

    kernels: Sequence[Kernel]
    weights: Sequence[float] = ()

    def __post_init__(self) -> None:
        kernels = tuple(self.kernels)
        if not kernels or not all(isinstance(kernel, Kernel) for kernel in kernels):
            raise TypeError(f"kernels must be a list of kernel objects; got {self.kernels!r}.")
        weights = [positive("Each weight", float(weight)) for weight in self.weights] or [1.0] * len(kernels)
        if len(weights) != len(kernels):
            raise ValueError(f"There are {len(kernels)} kernels, but {len(weights)} weights.")
        object.__setattr__(self, "kernels", kernels)
        object.__setattr__(self, "weights", tuple(weight / sum(weights) for weight in weights))

    @property
    def _tuned(self) -> list[tuple[Kernel, float]]:
        return [(k, weight) for k, weight in zip(self.kernels, self.weights, strict=True) if k.uses_step]

    @property
    def uses_step(self) -> bool:
        return bool(self._tuned)

    @property
    def whitened(self) -> bool:
        return all(kernel.whitened for kernel in self.kernels)

    @property
    def compiles(self) -> bool:
        return all(kernel.compiles for kernel in self.kernels)

    @property
    def longest_step(self) -> float:
        return min((kernel.longest_step for kernel, _ in self._tuned), default=math.inf)

    def first_step(self, dimension: int, misfit: float) -> float:
        return min((kernel.first_step(dimension, misfit) for kernel, _ in self._tuned), default=1.0)

    def acceptance_goal(self, step: float, coherence: float) -> float:
        goals = sum(weight * kernel.acceptance_goal(step, coherence) for kernel, weight in self._tuned)
        return goals / (sum(weight for _, weight in self._tuned) or 1)

    def gradients(self, dimension: int) -> int:
        return sum(kernel.gradients(dimension) for kernel in self.kernels)

    def noise_sizes(self, dimension: int) -> tuple[int, int]:
        normals, uniforms = map(sum, zip(*(k.noise_sizes(dimension) for k in self.kernels), strict=True))
        return 2 * normals, 2 * uniforms + 1

    def _shares(self, point: Point, noise: Noise) -> Iterator[Noise]:
        """Noise for each kernel to tick on, and then more for each to begin anew on."""
        normal, uniform = noise
        for kernel in (*self.kernels, *self.kernels):
            normals, uniforms = kernel.noise_sizes(point.position.shape[1])
            yield Noise(normal[:, :normals], uniform[:uniforms])
            normal, uniform = normal[:, normals:], uniform[uniforms:]

    def choose(self, point: Point, uniform: Tensor) -> Tensor:
        """Each chain's next kernel. The choice must not depend on its position."""
        edges = itertools.accumulate(self.weights[:-1])
        return sum((uniform >= edge for edge in edges), torch.zeros_like(uniform))

    def start(self, point: Point, tuning: Tuning, noise: Noise) -> MixtureState:
        shares = self._shares(point, noise)
        states = tuple(kernel.start(point, tuning, next(shares)) for kernel in self.kernels)
        return MixtureState(point, self.choose(point, noise.uniform[-1]), states)

    def tick(
        self, state: MixtureState, target: Target, tuning: Tuning, noise: Noise
    ) -> tuple[MixtureState, Report]:
        shares, states = self._shares(state.point, noise), []
        point, report = state.point, None
        for number, (kernel, before) in enumerate(zip(self.kernels, state.states, strict=True)):
            chosen = state.choice == number
            after, own = kernel.tick(before, target, tuning, next(shares))
            if self.uses_step and not kernel.uses_step:
                own = own._replace(tried=torch.zeros_like(own.tried), acceptance=0 * own.acceptance)
            states.append(select(chosen, after, before))
            point, report = select(chosen, after.point, point), select(chosen, own, report or own)
        assert report is not None
        finished = report.finished
        anew = tuple(
            k.resume(s, point, tuning, next(shares)) for k, s in zip(self.kernels, states, strict=True)
        )
        choice = torch.where(finished, self.choose(point, noise.uniform[-1]), state.choice)
        return MixtureState(point, choice, select(finished, anew, tuple(states))), report
