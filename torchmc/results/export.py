"""Tensors as ArviZ's labelled groups."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
lazy import xarray  # Takes a second, which a run should not wait for.

_WITHOUT_DRAWS = {"observed_data", "constant_data", "predictions_constant_data"}


def _array(values: Any) -> np.ndarray:
    return values.numpy(force=True) if isinstance(values, torch.Tensor) else np.asarray(values)


def inference_data(
    groups: Mapping[str, Mapping[str, Any]],
    shape: tuple[int, ...],
    observed: Collection[str],
    dims: Mapping[str, Sequence[str]],
    coords: Mapping[str, Any],
) -> Any:
    """`shape` is chains and draws. The variables named in `observed` have an observation axis after those."""
    if strange := [group for group, variables in groups.items() if not isinstance(variables, Mapping)]:
        raise TypeError(f"{strange[0]} must be a dict of tensors by name, such as {{'y': values}}.")
    if unknown := set(dims).difference(*groups.values()):
        raise ValueError(f"dims names {sorted(unknown)}, but no group has such a variable.")

    def unused(axis: str) -> str:
        return unused(f"{axis}_") if any(axis in variables for variables in groups.values()) else axis

    def axes_of(group: str, name: str, values: np.ndarray) -> list[str]:
        if group not in _WITHOUT_DRAWS and values.shape[:2] != shape:
            raise ValueError(
                f"{name!r} in {group} has shape {values.shape}, which must begin {tuple(shape)}."
            )
        leading = [] if group in _WITHOUT_DRAWS else ["chain", "draw", *["observation"] * (name in observed)]
        given = dims.get(name, ())
        named, count = [given] if isinstance(given, str) else list(given), values.ndim - len(leading)
        if len(named) > count:
            raise ValueError(f"dims gives {name!r} {len(named)} axes, but in {group} it has {count}.")
        axes = [*leading, *named, *(unused(f"{name}_dim_{axis}") for axis in range(len(named), count))]
        # An axis's labels would take the place of a variable of the same name.
        if clashing := [axis for axis in axes if axis in groups[group] or axes.count(axis) > 1]:
            raise ValueError(
                f"In {group}, {clashing[0]!r} names an axis of {name!r} and also a variable or another axis. "
                "Choose other dims, or rename the variable: "
                f"result.draws['new'] = result.draws.pop({clashing[0]!r})."
            )
        return axes

    def dataset(group: str) -> Any:
        arrays = {name: _array(values) for name, values in groups[group].items()}
        data = xarray.Dataset({name: (axes_of(group, name, a), a) for name, a in arrays.items()})
        labels = {axis: _array(coords.get(axis, range(size))) for axis, size in data.sizes.items()}
        return data.assign_coords(labels).assign_attrs(inference_library="torchmc")

    return xarray.DataTree.from_dict({group: dataset(group) for group in groups})
