"""The user's function as a value and gradient in flat, unconstrained space."""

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
from torchmc.model.guard import Guard, Raising, validating
from torchmc.model.layout import LONE_NAME, Layout, Parameters, as_dict
from torchmc.model.masking import DroppingNaN, Masking
from torchmc.model.recording import Recording
from torchmc.torch_private import quiet_vmap
from torchmc.trees import joined
from torchmc_flows import Point
from torchmc_flows.bijection import differentiable

_BATCHED: Cache[Callable[..., tuple[Tensor, ...]]] = Cache()
# A constant this low stands for minus infinity. Taken at its word, it is a cliff that no step resolves.
PENALTY = -1e6


class PerformanceWarning(UserWarning):
    """Sampling is right but takes a slower route."""


def warn_of_failure(doing: str, cause: Exception) -> None:
    reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
    warnings.warn(f"Running {doing} failed: {reason}", PerformanceWarning, stacklevel=3)


class Unsampleable(ValueError):
    """This density has no finite start, or its dtype cannot resolve it. With other data it might do."""


@dataclass(frozen=True)
class Density:
    """`function(positions [n, d], *constants)` gives log densities and gradients.

    `key` names the function's graph, and is None when it has none. When recorded, it took
    `operations` steps that wrote `elements` numbers, and `looped` more for each chain inside XLA. If it
    holds for one number of chains only, `for_chains(positions)` may give it for another.
    """

    function: Callable[..., tuple[Tensor, ...]]
    constants: tuple[Tensor, ...] = ()
    key: str | None = None
    operations: int = 0
    elements: float = math.inf
    looped: int = 0
    for_chains: Callable[[Tensor], Density] | None = None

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

    def call(self, parameters: Parameters) -> Any:
        with validating():
            return self.log_prob(parameters, *self.args)

    def parameters_at(self, position: Tensor) -> Parameters:
        """What `call` takes at one point `[d]`."""
        return self.layout.constrain(position[None] if self.batched else position)[0]

    def value(self, flat: Tensor) -> Tensor:
        """The user's log density plus Jacobian at one point `[d]`, or at `[n, d]` if it is batched."""
        if self.batched and flat.dim() == 1:
            return self.value(flat[None])[0]
        parameters, log_det = self.layout.constrain(flat)
        value = self._with_own_gradient(parameters, flat) if self.with_gradient else self.call(parameters)
        if isinstance(value, tuple):
            raise TypeError("log_prob returned a tuple. If it is (value, gradient), pass with_gradient=True.")
        if not isinstance(value, Tensor):
            if not isinstance(value, float | int):
                raise TypeError(f"log_prob must return a tensor; got {type(value).__name__}.")
            value = flat.new_full(flat.shape[:-1], value if math.isfinite(value) else -math.inf)
        if flat.requires_grad and not value.requires_grad:
            value = value.where(value > PENALTY, -math.inf)
        if value.numel() != flat.shape[:-1].numel():
            wanted = "one value per chain" if self.batched else "a scalar; sum its terms"
            raise ValueError(f"log_prob returned shape {tuple(value.shape)}, but must return {wanted}.")
        return (value.reshape(flat.shape[:-1]) + log_det).to(flat.dtype)

    def _with_own_gradient(self, parameters: Parameters, flat: Tensor) -> Tensor:
        """The user's value, joined to `parameters` in such a way that autograd finds the user's gradient."""
        values, batch = as_dict(parameters), flat.shape[:-1]
        returned = self.call(self.layout.structured({k: t.detach() for k, t in values.items()}))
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
            value = value + (gradient.nan_to_num(0, 0, 0) * (at - at.detach())).reshape(*batch, -1).sum(-1)
        return value

    def guarded(self, flat: Tensor, guard: Guard, drops_nan: bool = False) -> tuple[Tensor, Tensor]:
        """`value` and its gradient, with minus infinity if any of the guard's flags has failed."""
        with torch.inference_mode(False), torch.enable_grad():
            leaf = differentiable(flat).requires_grad_()
            with guard:
                value = self.value(leaf)
            if value.requires_grad:
                with DroppingNaN() if drops_nan else contextlib.nullcontext():
                    (gradient,) = torch.autograd.grad(value.sum(), leaf, materialize_grads=True)
            else:
                gradient = torch.zeros_like(flat)
            if guard.flags:
                # Checks on Python numbers are host scalars, which `logical_and` cannot mix with a device's.
                valid = functools.reduce(operator.and_, guard.flags)
                value = value.detach().where(valid, -math.inf)
        return value.detach(), gradient

    def value_and_gradient(self, flat: Tensor) -> tuple[Tensor, Tensor]:
        """The density as it is written, at one point. Every faster route is held to this."""
        guard = Raising()
        try:
            value, gradient = self.guarded(flat, guard)
        except ValueError, torch.linalg.LinAlgError:
            if not guard.failed:
                raise
            return self.guarded(flat, Masking(), drops_nan=True)
        if value.isfinite() and not gradient.isfinite().all():
            return self.guarded(flat, guard, drops_nan=True)
        return value, gradient

    def one_by_one(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        values, gradients = positions.new_full(positions.shape[:1], -math.inf), torch.zeros_like(positions)
        for index in positions.isfinite().all(-1).nonzero().flatten().tolist():
            values[index], gradients[index] = self.value_and_gradient(positions[index])
        return values, gradients

    def all_at_once(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        values, gradients = self.guarded(positions, Guard())
        # A failed check does not say which chain failed it.
        if values.isneginf().all():
            return self.one_by_one(positions)
        if gradients[values.isfinite()].isfinite().all():
            return values, gradients
        return self.guarded(positions, Guard(), drops_nan=True)


def over_chains(recording: Recording) -> Callable[..., tuple[Tensor, ...]]:
    """The recorded graph, batched over its first input."""
    shared = len(recording.inputs) - 1 + len(recording.constants)
    return _BATCHED.get(recording.key, lambda: quiet_vmap(recording.graph(), in_dims=(0, *[None] * shared)))


def vmapped(recording: Recording) -> Density:
    """The recording of one point as a density of many."""
    return Density.of(recording, over_chains(recording))
