"""A parameter's shape and support, and its map to and from unconstrained space."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from benchmarks.targets.namespace import Array, Namespace


@dataclass(frozen=True)
class Parameter:
    shape: tuple[int, ...] = ()
    support: Literal["real", "positive", "unit", "ordered"] = "real"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def constrain(self, xp: Namespace, free: Array) -> tuple[Array, Array]:
        """Return the value at an unconstrained point, and the log-determinant of the Jacobian."""
        match self.support:
            case "real":
                return free, 0.0
            case "positive":
                return xp.exp(free), free.sum()
            case "unit":
                return xp.exp(-xp.softplus(-free)), -(xp.softplus(free) + xp.softplus(-free)).sum()
            case "ordered":
                return xp.concatenate([free[:1], xp.exp(free[1:])]).cumsum(0), free[1:].sum()

    def unconstrain(self, values: np.ndarray) -> np.ndarray:
        match self.support:
            case "real":
                return values
            case "positive":
                return np.log(values)
            case "unit":
                return np.log(values) - np.log1p(-values)
            case "ordered":
                return np.concatenate([values[..., :1], np.log(np.diff(values))], axis=-1)

    def torch_constraint(self) -> Any:
        if self.support == "ordered":
            import torchmc

            return torchmc.ordered

        from torch.distributions import constraints

        by_support = {
            "real": constraints.real,
            "positive": constraints.positive,
            "unit": constraints.unit_interval,
        }
        return by_support[self.support]


def real(*shape: int) -> Parameter:
    return Parameter(shape)


def positive(*shape: int) -> Parameter:
    return Parameter(shape, "positive")


def unit(*shape: int) -> Parameter:
    return Parameter(shape, "unit")


def ordered(length: int) -> Parameter:
    return Parameter((length,), "ordered")
