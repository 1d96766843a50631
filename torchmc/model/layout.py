"""How the user's variables map to one flat unconstrained vector."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Transform
from torch.distributions.constraints import Constraint

from torchmc.model.constraints import transform_onto

Parameters = Tensor | dict[str, Tensor]
LONE_NAME = "x"
_MAPPINGS = Mapping, nn.ParameterDict


class Variable(NamedTuple):
    """`span` is where its unconstrained coordinates lie in the flat vector."""

    name: str
    shape: torch.Size
    free_shape: torch.Size
    span: slice
    constraint: Constraint | None
    transform: Transform | None


def element_name(name: str, index: Sequence[Any]) -> str:
    return f"{name}[{', '.join(map(str, index))}]" if len(index) else name


def spans(shape: torch.Size, whole: torch.Size) -> bool:
    """Whether `shape` broadcasts to `whole` without enlarging it."""
    return len(shape) <= len(whole) and all(
        a in (1, b) for a, b in zip(shape[::-1], whole[::-1], strict=False)
    )


def as_dict(parameters: Parameters) -> dict[str, Tensor]:
    return parameters if isinstance(parameters, dict) else {LONE_NAME: parameters}


def as_tensor(value: Any, label: str) -> Tensor:
    try:
        if isinstance(value, list | tuple) and any(isinstance(part, Tensor) for part in value):
            return torch.stack([torch.as_tensor(part).detach() for part in value])
        return value.detach() if isinstance(value, Tensor) else torch.from_numpy(np.array(value, order="C"))
    except TypeError, ValueError, RuntimeError:
        raise TypeError(f"{label} must be a number, array or tensor; got {value!r}.") from None


def _has_dtype(value: Any) -> bool:
    return any(map(_has_dtype, value)) if isinstance(value, list | tuple) else hasattr(value, "dtype")


def _as_tensors(values: Mapping[str, Any]) -> dict[str, Tensor]:
    """Bring starting values to one device and the widest floating dtype among them."""
    if strange := [name for name in values if not isinstance(name, str)]:
        raise TypeError(f"The keys of init must be strings; got {strange[0]!r}.")
    tensors = {name: as_tensor(value, f"init for {name!r}") for name, value in values.items()}
    typed = [t for name, t in tensors.items() if _has_dtype(values[name])]
    dtypes = [t.dtype for t in typed if t.is_floating_point() or t.is_complex()]
    dtype = functools.reduce(torch.promote_types, dtypes or [torch.get_default_dtype()])
    if dtype not in (torch.float32, torch.float64):
        raise TypeError(f"init must be float32 or float64; got {dtype}.")
    devices = {value.device for value in values.values() if isinstance(value, Tensor)}
    if len(devices) > 1:
        raise ValueError(f"init must be on one device; got {sorted(map(str, devices))}.")
    device = devices.pop() if devices else torch.get_default_device()
    return {name: t.to(device, dtype, copy=True) for name, t in tensors.items()}


def _unconstrained(value: Tensor, constraint: Any, transform: Transform | None, label: str) -> Tensor:
    if transform is not None:
        if value.dim() < constraint.event_dim or not constraint.check(value).all():
            raise ValueError(f"{label} is outside its constraint, {constraint}.")
        value = transform.inv(value).to(value.dtype)
    if not value.isfinite().all():
        raise ValueError(f"{label} must be finite and strictly inside any constraint.")
    return value


class Layout:
    """The structure of `init`, with its constraints. `origin` is `init` in unconstrained space.

    Isokinetic dynamics need two dimensions, so a single coordinate gets a standard normal companion:
    `size` counts the user's coordinates and `len(origin)` the sampled ones.
    """

    def __init__(self, init: Any, constraints: Any = None) -> None:
        self.is_dict = isinstance(init, _MAPPINGS)
        values = _as_tensors(init if self.is_dict else {LONE_NAME: init})
        if not isinstance(constraints, Mapping):
            constraints = {} if constraints is None else dict.fromkeys(values, constraints)
        if unknown := [name for name in constraints if name not in values]:
            raise ValueError(f"constraints names {unknown}, but the variables in init are {list(values)}.")
        self.variables: list[Variable] = []
        pieces, self.size = [], 0
        for name, value in values.items():
            constraint = constraints.get(name)
            transform = None if constraint is None else transform_onto(constraint, name)
            free = _unconstrained(value, constraint, transform, f"init for {name!r}")
            span = slice(self.size, self.size + free.numel())
            self.variables.append(Variable(name, value.shape, free.shape, span, constraint, transform))
            pieces.append(free.flatten())
            self.size = span.stop
        if not self.size:
            raise ValueError("init holds no values to sample.")
        self._sizes = [*map(len, pieces), int(self.size == 1)]
        self.origin = torch.cat([*pieces, pieces[0].new_zeros(self._sizes[-1])])

    def structured(self, values: dict[str, Tensor]) -> Parameters:
        return values if self.is_dict else values[LONE_NAME]

    def constrain(self, flat: Tensor) -> tuple[Parameters, Tensor | float]:
        """Parameters for `flat` `[..., d]`, with the log density that the change of variables adds."""
        batch = flat.shape[:-1]
        *pieces, companion = flat.split(self._sizes, -1)
        terms = [companion.square().sum(-1) / -2] if self.size == 1 else []
        values = {}
        for variable, piece in zip(self.variables, pieces, strict=True):
            value = free = piece.reshape((*batch, *variable.free_shape))
            if variable.transform is not None:
                value = variable.transform(free)
                log_det = variable.transform.log_abs_det_jacobian(free, value)
                terms.append(log_det.unsqueeze(-1).flatten(len(batch)).sum(-1))
            values[variable.name] = value
        return self.structured(values), sum(terms, 0.0)

    def unconstrain(self, starts: Any) -> Tensor:
        """`[chain, d]` for a list of points, or for one point whose values have a leading chain axis."""
        names = [variable.name for variable in self.variables]
        listed = self.is_dict and isinstance(starts, list | tuple)
        points = starts if listed else [starts if self.is_dict else {LONE_NAME: starts}]
        if not points or not all(isinstance(p, _MAPPINGS) and set(p) == set(names) for p in points):
            raise ValueError(f"starts must give every variable of init, {names}, and no other.")
        pieces: list[Tensor] = []
        for name, shape, _, _, constraint, transform in self.variables:
            label = f"starts for {name!r}"
            value = as_tensor([p[name] for p in points] if listed else points[0][name], label)
            chains = len(pieces[0]) if pieces else max(1, value.shape[:1].numel())
            if value.shape != (chains, *shape):
                raise ValueError(
                    f"{label} has shape {tuple(value.shape)}; with a row for each chain it would have "
                    f"{(chains, *shape)}."
                )
            pieces.append(
                _unconstrained(value.to(self.origin), constraint, transform, label).reshape(chains, -1)
            )
        return torch.cat([*pieces, self.origin[self.size :].expand(chains, -1)], 1)

    def variables_at(self, coordinates: Tensor) -> list[str]:
        """The variables that own a coordinate marked in the boolean `coordinates` `[d]`."""
        return [variable.name for variable in self.variables if coordinates[variable.span].any()]
