"""The interface that every kernel has."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from torchmc_flows import Point, Target


class Tuning(NamedTuple):
    """The step size, one for all chains or `[chain]`, and the time over which momentum is forgotten."""

    step: Tensor
    coherence: Tensor


class Noise(NamedTuple):
    """One tick's randomness: `normal` `[chain, n]` and `uniform` `[m, chain]`, by `Kernel.noise_sizes`."""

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

    @classmethod
    def plain(cls, finished: Tensor, acceptance: Tensor, blocked: Tensor) -> Report:
        """For kernels with one step size and no tree."""
        never = torch.zeros_like(finished)
        return cls(finished, finished, acceptance.where(finished, 0), never, never, blocked & finished, never)


class Kernel(ABC):
    """A pure tensor function: fixed shapes, masks in place of branches, and noise passed in.

    A state is a named tuple of `[chain, ...]` tensors whose first field, `point`, is the chain's latest draw.
    Kernels must be hashable, with equal kernels behaving alike, since compiled ticks are cached.
    """

    uniforms: ClassVar[int] = 0
    # Whether no chain reads another's state or noise, so that each core may run some by itself.
    independent: ClassVar[bool] = False

    def noise_sizes(self, dimension: int) -> tuple[int, int]:
        """How many normal and uniform numbers each chain needs in a tick."""
        return dimension, self.uniforms

    def gradients(self, dimension: int) -> int:
        """How many times a tick evaluates the target."""
        return 1

    @property
    def uses_step(self) -> bool:
        """Whether `Tuning.step` changes the acceptance, so that warmup should tune it."""
        return True

    @property
    def whitened(self) -> bool:
        """Whether the kernel works in the space that warmup fits, or else in the unconstrained one."""
        return True

    @property
    def compiles(self) -> bool:
        """False if a tick reads values on the host, or calls code whose behaviour may change."""
        return True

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
        """Advance every chain by one tick."""

    def resume(self, state: Any, point: Point, tuning: Tuning, noise: Noise) -> Any:
        """As `start`, keeping whatever `state` carries from one transition to the next."""
        return self.start(point, tuning, noise)


def one_of(option: str, value: Any, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{option} must be one of {list(choices)}; got {value!r}.")


def whole(option: str, value: Any, least: int, most: int) -> None:
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        raise ValueError(f"{option} must be an integer from {least} to {most:,}; got {value!r}.")


def positive(option: str, value: Any) -> float:
    if not isinstance(value, Real) or not float(value) > 0:
        raise ValueError(f"{option} must be a positive number; got {value!r}.")
    return float(value)


def select[Tree](mask: Tensor, chosen: Tree, other: Tree) -> Tree:
    """`torch.where` over the chains of two nested named tuples. Selection never lets a NaN through."""
    masks = {1: mask}

    def pick(a: Any, b: Any) -> Any:
        if not isinstance(a, Tensor):
            return tuple.__new__(type(a), map(pick, a, b, strict=True))
        rank = a.dim()
        if rank not in masks:
            masks[rank] = mask.view(-1, *[1] * (rank - 1))
        return torch.where(masks[rank], a, b)

    return pick(chosen, other)
