"""What is stored of each draw: unconstrained coordinates, and then the constrained values that differ."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints

from torchmc.model.headroom import headroom, loses_mass, tallies
from torchmc.model.layout import Layout, Parameters, Variable, element_name

# A variable that is not kept is still judged, by at most this many of its coordinates.
_SAMPLED = 256


class _Group(NamedTuple):
    """Adjacent columns: every `stride`-th coordinate of a variable, or its constrained values."""

    variable: Variable
    columns: slice
    stride: int
    constrained: bool


class Selection:
    """Of its `width` columns, the first `free` are coordinates; they are all of them if it is `whole`."""

    def __init__(self, layout: Layout, keep: Sequence[str] | None) -> None:
        names = [variable.name for variable in layout.variables]
        if unknown := [name for name in keep or () if name not in names]:
            raise ValueError(f"keep names {unknown}, but the variables in init are {names}.")
        self.layout, self._kept = layout, keep or names
        self._groups: list[_Group] = []
        self.width = 0
        for variable in layout.variables:
            size = variable.free_shape.numel()
            stride = 1 if variable.name in self._kept else max(1, math.ceil(size / _SAMPLED))
            self._append(variable, math.ceil(size / stride), stride, constrained=False)
        self.free, self.whole = self.width, self.width == layout.size
        for variable, _, stride, _ in list(self._groups):
            if variable.transform is not None and stride == 1:
                self._append(variable, variable.shape.numel(), 1, constrained=True)

    def _append(self, variable: Variable, count: int, stride: int, constrained: bool) -> None:
        self._groups.append(_Group(variable, slice(self.width, self.width + count), stride, constrained))
        self.width += count

    def columns(self, position: Tensor) -> list[Tensor]:
        """Pieces `[n, k]` that make up the columns of positions `[n, d]`."""
        pieces = [position[:, : self.free]] if self.whole else []
        for variable, _, stride, constrained in self._groups:
            if constrained and variable.transform is not None:
                free = position[:, variable.span].reshape(len(position), *variable.free_shape)
                pieces.append(variable.transform(free).unsqueeze(-1).flatten(1).to(position.dtype))
            elif not self.whole:
                pieces.append(position[:, variable.span][:, ::stride])
        return pieces

    def name(self, column: int) -> str:
        """A simplex or matrix lends its own name to all of its unconstrained coordinates."""
        variable, columns, stride, constrained = next(g for g in self._groups if column < g.columns.stop)
        if not constrained and variable.shape != variable.free_shape:
            return variable.name
        return element_name(
            variable.name, np.unravel_index((column - columns.start) * stride, variable.shape)
        )

    def constrained(self, column: int) -> int:
        """The column that holds the user's own value for this coordinate, or else the coordinate's."""
        own = next(group for group in self._groups if column < group.columns.stop)
        twin = [group for group in self._groups if group.variable is own.variable][-1]
        same_shape = own.variable.shape == own.variable.free_shape
        return column - own.columns.start + twin.columns.start if same_shape else column

    def crowding(self, page: Tensor) -> Tensor:
        """The `tallies` `[3, ..., column]` of a page `[draw, chain, ..., column]`."""
        rooms = []
        for variable, columns, stride, constrained in self._groups:
            values = page[..., columns]
            if constrained:
                room = headroom(values.reshape(*page.shape[:-1], *variable.shape), variable.constraint)
            elif variable.transform is None:
                room = headroom(values, None)
            else:  # Where only some coordinates are stored, they stand in as logarithms.
                room = headroom(values.exp(), constraints.positive) if stride > 1 else values.abs() + math.inf
            rooms.append(room.reshape(values.shape))
        return tallies(torch.cat(rooms, -1))

    def out_of_range(self, crowding: Tensor, draws: int, ess: float) -> list[str]:
        """The variables with mass that their dtype cannot hold, given the `crowding` of so many draws."""
        lost = loses_mass(crowding, draws, ess)
        return list(dict.fromkeys(group.variable.name for group in self._groups if lost[group.columns].any()))

    def parameters(self, pages: Iterable[Tensor], chains: int, draws: int, like: Tensor) -> Parameters:
        """The kept variables `[chain, draw, ...]`, from pages `[draw, chain, column]`."""
        groups = {group.variable.name: group for group in self._groups if group.variable.name in self._kept}
        values = {name: like.new_empty(chains, draws, *g.variable.shape) for name, g in groups.items()}
        done = 0
        for page in pages:
            for name, group in groups.items():
                part = page[..., group.columns].transpose(0, 1)
                values[name].narrow(1, done, len(page)).copy_(
                    part.view(*part.shape[:2], *group.variable.shape)
                )
            done += len(page)
        return self.layout.structured(values)
