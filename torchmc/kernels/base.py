"""The interface that every kernel has."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from torchmc.trees import Tree
from torchmc_flows import Point, Target


class Tuning(NamedTuple):
    """The step size, one for all chains or `[chain]`, and the time over which momentum is forgotten."""

    step: Tensor
    coherence: Tensor


class Noise(NamedTuple):
    """One tick's randomness: `normal` is `[chain, d]` and `uniform` is `[kernel.uniforms, chain]`."""

    normal: Tensor
    uniform: Tensor


class Report(NamedTuple):
    """What happened to each chain in one tick."""

    finished: Tensor  # A transition ended, and the state's point is its draw.
    tried: Tensor  # A step of the full size ended.
    acceptance: Tensor  # exp(-|energy error|) of that step, or zero.
    refined: Tensor  # That step was too coarse.
    diverged: Tensor  # The finest refinement was too coarse as well.
    blocked: Tensor  # A proposal was refused for leaving the density's support.
    saturated: Tensor  # An orbit was cut at its greatest depth.


class Kernel(ABC):
    """A pure tensor function: fixed shapes, masks in place of branches, and noise passed in.

    A state is a named tuple of `[chain, ...]` tensors whose first field, `point`, is the chain's latest draw.
    Kernels must be hashable, with equal kernels behaving alike, since compiled ticks are cached.
    """

    uniforms: ClassVar[int]

    @property
    def longest_step(self) -> float:
        return math.inf

    def first_step(self, dimension: int, misfit: float) -> float:
        """Where tuning starts, given the target's Fisher divergence from a standard normal."""
        return min(self.longest_step, dimension**-0.25)

    def acceptance_goal(self, step: float, coherence: float) -> float:
        """The mean of `Report.acceptance` that the step size is tuned for."""
        return 0.8

    @abstractmethod
    def start(self, point: Point, tuning: Tuning, noise: Noise) -> Any:
        """A state that is about to begin a transition from `point`."""

    @abstractmethod
    def tick(self, state: Any, target: Target, tuning: Tuning, noise: Noise) -> tuple[Any, Report]:
        """Advance every chain by one evaluation of `target`."""

    def resume(self, state: Any, point: Point, tuning: Tuning, noise: Noise) -> Any:
        """As `start`, keeping whatever `state` carries from one transition to the next."""
        return self.start(point, tuning, noise)


def select(mask: Tensor, chosen: Tree, other: Tree) -> Tree:
    """`torch.where` over the chains of two nested named tuples. Selection never lets a NaN through."""
    masks = {1: mask}

    def pick(a: Any, b: Any) -> Any:
        if not isinstance(a, Tensor):
            return type(a)(*map(pick, a, b))
        rank = a.dim()
        if rank not in masks:
            masks[rank] = mask.view(-1, *[1] * (rank - 1))
        return torch.where(masks[rank], a, b)

    return pick(chosen, other)
