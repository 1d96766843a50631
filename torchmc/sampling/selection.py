"""What is stored of each draw: unconstrained coordinates, and then the constrained values that differ."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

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

    def overflowing(self, extremes: Tensor) -> list[str]:
        """The variables that come near the limits of floating point, given each column's largest size."""
        largest = torch.finfo(extremes.dtype).max
        sizes = extremes.cpu().numpy()
        return [
            variable.name
            for variable, columns, _, constrained in self._groups
            if not constrained
            and (
                sizes[columns] > (largest**0.5 if variable.transform is None else 0.9 * math.log(largest))
            ).any()
        ]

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
