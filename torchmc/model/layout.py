"""How the user's variables map to one flat unconstrained vector."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Transform

from torchmc.model.constraints import transform_onto

Parameters = Tensor | dict[str, Tensor]
LONE_NAME = "x"


class Variable(NamedTuple):
    name: str
    shape: torch.Size
    free_shape: torch.Size
    transform: Transform | None


def element_names(name: str, shape: tuple[int, ...]) -> list[str]:
    return [f"{name}[{', '.join(map(str, index))}]" if index else name for index in np.ndindex(*shape)]


def as_dict(parameters: Parameters) -> dict[str, Tensor]:
    return parameters if isinstance(parameters, dict) else {LONE_NAME: parameters}


def _as_tensors(values: Mapping[str, Any]) -> dict[str, Tensor]:
    """Bring starting values to one device and the widest floating dtype among them."""
    tensors = {}
    for name, value in values.items():
        if not isinstance(name, str):
            raise TypeError(f"The keys of init must be strings; got {name!r}.")
        try:
            tensors[name] = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(f"init for {name!r} must be a number, array or tensor; got {value!r}.") from None
    typed = [t for name, t in tensors.items() if hasattr(values[name], "dtype")]
    dtypes = [t.dtype for t in typed if t.is_floating_point() or t.is_complex()]
    dtype = functools.reduce(torch.promote_types, dtypes or [torch.get_default_dtype()])
    if dtype not in (torch.float32, torch.float64):
        raise TypeError(f"init must be float32 or float64; got {dtype}.")
    devices = {value.device for value in values.values() if isinstance(value, Tensor)}
    if len(devices) > 1:
        raise ValueError(f"init must be on one device; got {sorted(map(str, devices))}.")
    device = devices.pop() if devices else torch.get_default_device()
    return {name: t.detach().to(device, dtype, copy=True) for name, t in tensors.items()}


class Layout:
    """The structure of `init`, with its constraints. `origin` is `init` in unconstrained space.

    Isokinetic dynamics need two dimensions, so a single coordinate gets a standard normal companion:
    `size` counts the user's coordinates and `len(origin)` the sampled ones.
    """

    def __init__(self, init: Any, constraints: Any = None) -> None:
        self.is_dict = isinstance(init, Mapping)
        values = _as_tensors(init if self.is_dict else {LONE_NAME: init})
        if not isinstance(constraints, Mapping):
            constraints = {} if constraints is None else dict.fromkeys(values, constraints)
        if unknown := [name for name in constraints if name not in values]:
            raise ValueError(f"constraints names {unknown}, but the variables in init are {list(values)}.")
        self.variables: list[Variable] = []
        pieces = []
        for name, value in values.items():
            free, transform = value, None
            if (constraint := constraints.get(name)) is not None:
                transform = transform_onto(constraint, name)
                if value.dim() < constraint.event_dim or not constraint.check(value).all():
                    raise ValueError(f"init for {name!r} is outside its constraint, {constraint}.")
                free = transform.inv(value).to(value.dtype)
            if not free.isfinite().all():
                raise ValueError(f"init for {name!r} must be finite and strictly inside any constraint.")
            self.variables.append(Variable(name, value.shape, free.shape, transform))
            pieces.append(free.flatten())
        self._constrained = [variable for variable in self.variables if variable.transform is not None]
        self.size = sum(map(len, pieces))
        if not self.size:
            raise ValueError("init holds no values to sample.")
        self._sizes = [*map(len, pieces), int(self.size == 1)]
        self.origin = torch.cat([*pieces, pieces[0].new_zeros(self._sizes[-1])])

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
        return (values if self.is_dict else values[LONE_NAME]), sum(terms, 0.0)

    def free_names(self) -> list[str]:
        """A name for each unconstrained coordinate; a simplex or matrix lends its name to all of them."""
        names = []
        for name, shape, free_shape, _ in self.variables:
            names += element_names(name, shape) if shape == free_shape else [name] * free_shape.numel()
        return names

    def columns(self, flat: Tensor) -> Tensor:
        """For draws `[draw, chain, d]`: the unconstrained coordinates, then every constrained value."""
        free = flat[..., : self.size]
        if not self._constrained:
            return free
        values = as_dict(self.constrain(flat)[0])
        return torch.cat([free, *(values[v.name].unsqueeze(-1).flatten(2) for v in self._constrained)], -1)

    def column_names(self) -> list[str]:
        return self.free_names() + [
            name for v in self._constrained for name in element_names(v.name, v.shape)
        ]

    def variables_at(self, coordinates: Tensor) -> list[str]:
        """The variables that own a coordinate marked in the boolean `coordinates` `[d]`."""
        marks = coordinates.split(self._sizes)
        return [variable.name for variable, mark in zip(self.variables, marks, strict=False) if mark.any()]

    def overflowing(self, flat: Tensor) -> list[str]:
        """The variables whose draws `[..., d]` come near the largest or smallest floating-point number."""
        largest = torch.finfo(flat.dtype).max
        sizes = torch.maximum(flat.flatten(0, -2).amax(0), -flat.flatten(0, -2).amin(0)).split(self._sizes)
        return [
            variable.name
            for variable, size in zip(self.variables, sizes, strict=False)
            if (size > (largest**0.5 if variable.transform is None else 0.9 * math.log(largest))).any()
        ]
