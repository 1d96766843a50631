"""A parameter's shape and support, and its map to and from unconstrained space, which is torchmc's."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from benchmarks.targets.namespace import Array, Namespace


@dataclass(frozen=True)
class Parameter:
    """`lower` bounds the supports "above" and "interval", and `upper` the second."""

    shape: tuple[int, ...] = ()
    support: Literal["real", "above", "interval", "ordered", "simplex", "corr_cholesky"] = "real"
    lower: float = 0.0
    upper: float = 1.0

    @property
    def free_shape(self) -> tuple[int, ...]:
        match self.support:
            case "simplex":
                return (self.shape[0] - 1,)
            case "corr_cholesky":
                return (math.comb(self.shape[0], 2),)
        return self.shape

    @property
    def size(self) -> int:
        """Return the number of unconstrained coordinates."""
        return math.prod(self.free_shape)

    def constrain(self, xp: Namespace, free: Array) -> tuple[Array, Array]:
        """Return the value at an unconstrained point, and the Jacobian's log-determinant up to a constant."""
        match self.support:
            case "real":
                return free, 0.0
            case "above":
                return self.lower + xp.exp(free) if self.lower else xp.exp(free), free.sum()
            case "interval":
                value = self.lower + (self.upper - self.lower) * xp.sigmoid(free)
                return value, -(xp.softplus(free) + xp.softplus(-free)).sum()
            case "ordered":
                return xp.concatenate([free[:1], xp.exp(free[1:])]).cumsum(0), free[1:].sum()
            case "simplex":
                return _break_stick(xp, free, self.shape[0])
            case "corr_cholesky":
                return _correlation_factor(xp, free, self.shape[0])

    def unconstrain(self, values: np.ndarray) -> np.ndarray:
        match self.support:
            case "real":
                return values
            case "above":
                return np.log(values - self.lower)
            case "interval":
                return np.log(values - self.lower) - np.log(self.upper - values)
            case "ordered":
                return np.concatenate([values[..., :1], np.log(np.diff(values))], axis=-1)
            case "simplex":
                return np.log(values[..., :-1] / _sums_to_end(values)[..., 1:]) + _stick_offsets(*self.shape)
            case "corr_cholesky":
                row, column = np.tril_indices(self.shape[0], -1)
                rest = np.sqrt(_sums_to_end(values**2)[..., row, column + 1])
                return np.arcsinh(values[..., row, column] / rest)

    def torch_constraint(self) -> Any:
        from torch.distributions import constraints

        match self.support:
            case "above":
                return constraints.greater_than(self.lower) if self.lower else constraints.positive
            case "interval":
                return constraints.interval(self.lower, self.upper)
            case "ordered":
                import torchmc

                return torchmc.ordered
        return getattr(constraints, self.support)


def _sums_to_end(values: np.ndarray) -> np.ndarray:
    return values[..., ::-1].cumsum(-1)[..., ::-1]


def _stick_offsets(length: int) -> np.ndarray:
    """Return the shifts that put the uniform simplex at the origin."""
    return np.log(np.arange(length - 1, 0, -1))


def _break_stick(xp: Namespace, free: Array, length: int) -> tuple[Array, Array]:
    logit, zero = free - xp.asarray(_stick_offsets(length)), xp.asarray(np.zeros(1))
    log_fraction = xp.concatenate([-xp.softplus(-logit), zero])
    log_value = log_fraction + xp.concatenate([zero, -xp.softplus(logit).cumsum(0)])
    return xp.exp(log_value), log_value.sum()


def _correlation_factor(xp: Namespace, free: Array, size: int) -> tuple[Array, Array]:
    """Build each row of unit length from partial correlations tanh(free)."""
    below = np.tri(size, k=-1)
    source = np.zeros((size, size), dtype=np.int64)
    source[np.tril_indices(size, -1)] = np.arange(math.comb(size, 2))
    entries = free[xp.asarray(source)] * xp.asarray(below)
    log_shrinkage = 2 * (math.log(2) - entries - xp.softplus(-2 * entries)) * xp.asarray(below)
    log_left = log_shrinkage.cumsum(1) - log_shrinkage
    factor = (xp.tanh(entries) + xp.asarray(np.eye(size))) * xp.exp(log_left / 2)
    return factor, (log_shrinkage + log_left * xp.asarray(below) / 2).sum()


def real(*shape: int) -> Parameter:
    return Parameter(shape)


def above(lower: float, *shape: int) -> Parameter:
    return Parameter(shape, "above", lower)


def positive(*shape: int) -> Parameter:
    return above(0.0, *shape)


def interval(lower: float, upper: float, *shape: int) -> Parameter:
    return Parameter(shape, "interval", float(lower), float(upper))


def unit(*shape: int) -> Parameter:
    return interval(0, 1, *shape)


def ordered(length: int) -> Parameter:
    return Parameter((length,), "ordered")


def simplex(length: int) -> Parameter:
    return Parameter((length,), "simplex")


def corr_cholesky(size: int) -> Parameter:
    return Parameter((size, size), "corr_cholesky")
