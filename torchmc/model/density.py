"""The user's function as a batched value and gradient, by the fastest route that is faithful to it."""

import contextlib
import functools
import math
import operator
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmc.model.cache import Cache
from torchmc.model.guard import Guard, validating
from torchmc.model.layout import LONE_NAME, Layout, Parameters, as_dict
from torchmc.model.tracing import Recording, Untraceable, record
from torchmc.torch_private import quiet_vmap
from torchmc.trees import joined
from torchmc_flows import Point
from torchmc_flows.bijection import differentiable

_BATCHED: Cache[Callable[..., tuple[Tensor, ...]]] = Cache()


class PerformanceWarning(UserWarning):
    """Sampling is right but takes a slower route."""


@dataclass(frozen=True)
class Density:
    """`function(positions [n, d], *constants)` gives log densities and gradients.

    `key` names the function's graph, and is None when it has none. When recorded, it took
    `operations` steps that wrote `elements` numbers.
    """

    function: Callable[..., tuple[Tensor, ...]]
    constants: tuple[Tensor, ...] = ()
    key: str | None = None
    operations: int = 0
    elements: float = math.inf

    @classmethod
    def of(cls, recording: Recording, function: Callable[..., tuple[Tensor, ...]]) -> Density:
        return cls(function, recording.constants, recording.key, len(recording.steps), recording.elements)

    def __call__(self, position: Tensor) -> Point:
        log_density, gradient = self.function(position, *self.constants)
        return Point(position, log_density, gradient)

    def in_chunks(self, size: int) -> Density:
        """The same density, evaluated at `size` positions at a time."""
        return Density(lambda positions: joined(*map(self, positions.split(size)))[1:])


class Model(NamedTuple):
    log_prob: Callable[..., Tensor]
    layout: Layout
    args: tuple[Any, ...]
    batched: bool
    with_gradient: bool

    def value(self, flat: Tensor) -> Tensor:
        """The user's log density plus Jacobian at one point `[d]`, or at `[n, d]` if it is batched."""
        if self.batched and flat.dim() == 1:
            return self.value(flat[None])[0]
        parameters, log_det = self.layout.constrain(flat)
        with validating():
            if self.with_gradient:
                value = self._with_own_gradient(parameters, flat)
            else:
                value = self.log_prob(parameters, *self.args)
        if isinstance(value, tuple):
            raise TypeError("log_prob returned a tuple. If it is (value, gradient), pass with_gradient=True.")
        if not isinstance(value, Tensor):
            if isinstance(value, float) and not math.isfinite(value):
                return flat.new_full(flat.shape[:-1], -math.inf)
            raise TypeError(f"log_prob must return a tensor; got {type(value).__name__}.")
        if value.numel() != flat.shape[:-1].numel():
            wanted = "one value per chain" if self.batched else "a scalar; sum its terms"
            raise ValueError(f"log_prob returned shape {tuple(value.shape)}, but must return {wanted}.")
        return (value.reshape(flat.shape[:-1]) + log_det).to(flat.dtype)

    def _with_own_gradient(self, parameters: Parameters, flat: Tensor) -> Tensor:
        """The user's value, joined to `parameters` in such a way that autograd finds the user's gradient."""
        values, batch = as_dict(parameters), flat.shape[:-1]
        returned = self.log_prob(
            self.layout.structured({k: t.detach() for k, t in values.items()}), *self.args
        )
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise TypeError("With with_gradient=True, log_prob must return (value, gradient).")
        value, gradients = returned[0], returned[1] if self.layout.is_dict else {LONE_NAME: returned[1]}
        if not isinstance(gradients, Mapping) or set(gradients) != set(values):
            raise ValueError(
                f"The gradient that log_prob returns must be a dict with the keys {list(values)}."
            )
        value = torch.as_tensor(value, dtype=flat.dtype, device=flat.device).detach()
        value = value.reshape(batch) if value.numel() == batch.numel() else value
        for name, at in values.items():
            gradient = torch.as_tensor(gradients[name], dtype=flat.dtype, device=flat.device).detach()
            if gradient.shape != at.shape:
                raise ValueError(
                    f"The gradient for {name!r} has shape {tuple(gradient.shape)}, not {tuple(at.shape)}."
                )
            value = value + (gradient * (at - at.detach())).reshape(*batch, -1).sum(-1)
        return value

    def value_and_gradient(self, flat: Tensor) -> tuple[Tensor, Tensor]:
        """As `value`, with minus infinity if any distribution check or factorisation failed."""
        with torch.inference_mode(False), torch.enable_grad(), Guard() as guard:
            leaf = differentiable(flat).requires_grad_()
            value = self.value(leaf)
            if value.requires_grad:
                (gradient,) = torch.autograd.grad(value.sum(), leaf, materialize_grads=True)
            else:
                gradient = torch.zeros_like(flat)
            if guard.checks:
                # Checks on Python numbers are host scalars, which `logical_and` cannot mix with a device's.
                valid = functools.reduce(operator.and_, guard.checks)
                value = value.detach().where(valid, -math.inf)
        return value.detach(), gradient

    def one_by_one(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        values, gradients = positions.new_full(positions.shape[:1], -math.inf), torch.zeros_like(positions)
        for index in positions.isfinite().all(-1).nonzero().flatten().tolist():
            values[index], gradients[index] = self.value_and_gradient(positions[index])
        return values, gradients

    def all_at_once(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        values, gradients = self.value_and_gradient(positions)
        # A failed check does not say which chain failed it.
        return self.one_by_one(positions) if values.isneginf().all() else (values, gradients)

    def traced(self, position: Tensor) -> Density:
        """Record the density at one point and batch the recording with `vmap`."""
        recording = record(self.value_and_gradient, [position])
        return Density.of(recording, over_chains(recording))

    def untraced(self) -> Density:
        return Density(self.all_at_once if self.batched else self.one_by_one)

    def density(self, check: Point) -> Density:
        """The traced density if it reproduces the directly evaluated `check`, or else the slow route."""
        try:
            density = self.traced(check.position[0])
            if not agree(density(check.position), check):
                raise Untraceable("its recording gives other values than it does")
        except Exception as cause:
            # The function has already run untraced, so this is no error of the user's.
            if not self.batched:
                warnings.warn(
                    f"log_prob is evaluated one chain at a time, which is slow, because {cause}. Use "
                    "torch.where in place of Python branches, or batch it yourself and pass batched=True.",
                    PerformanceWarning,
                    stacklevel=2,
                )
            return self.untraced()
        return density

    def renewed(self, old: Density, positions: Tensor) -> Density:
        """The density as it is now. Only a graph unlike the `old` one needs checking again."""
        if old.key is None:
            return self.untraced()
        with contextlib.suppress(Untraceable):
            if (density := self.traced(positions[0])).key == old.key:
                return density
        return self.density(Point(positions, *self.one_by_one(positions)))


def over_chains(recording: Recording) -> Callable[..., tuple[Tensor, ...]]:
    """The recorded graph, batched over its first input."""
    shared = recording.inputs - 1 + len(recording.constants)
    return _BATCHED.get(recording.key, lambda: quiet_vmap(recording.graph(), in_dims=(0, *[None] * shared)))


def matching(first: Any, second: Any) -> Tensor:
    """Marks the chains in which two tuples of `[chain, ...]` tensors match, up to rounding."""
    matches = []
    for a, b in zip(first, second, strict=True):
        a, b = a.reshape(len(a), -1), b.reshape(len(b), -1)
        same = a == b
        if a.is_floating_point():
            size = 1 + b.nan_to_num(0, 0, 0).abs().amax(-1, keepdim=True)
            same |= (a - b).abs() <= torch.finfo(a.dtype).eps ** 0.25 * size
            same |= ~(a.isfinite() | b.isfinite())
        matches.append(same.all(-1))
    return torch.stack(matches).all(0)


def most(chains: Tensor) -> bool:
    """Rounding can tip a comparison in one chain, while a wrong graph is wrong in all of them."""
    return bool(chains.float().mean() >= 0.75)


def agree(first: Any, second: Any) -> bool:
    return most(matching(first, second))
