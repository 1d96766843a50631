"""What a run returns."""

import os
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import Tensor

from torchmc.diagnostics.summary import Summary, summarise
from torchmc.model.layout import Parameters, as_dict
from torchmc.storage import read, write


class ConvergenceWarning(UserWarning):
    """The draws cannot be trusted; the message says why and what to do."""


@dataclass(repr=False, eq=False)
class Result:
    """Draws `[chain, draw, ...]` in constrained space, structured as `init`, with the verdict on them.

    Attributes:
        stats: Tensors `[chain, draw]` under ArviZ's names.
        warnings: Why `converged` is false, a sentence for each cause.
        gradient_evaluations: One per chain per evaluation, for "warmup" and "sampling".
        choices: What warmup chose for the linear map, flow and kernel, and why.
        interrupted: Whether Ctrl-C or an exception ended the run early.
    """

    draws: Parameters
    stats: dict[str, Tensor]
    converged: bool
    warnings: list[str]
    gradient_evaluations: dict[str, int]
    choices: dict[str, str] = field(default_factory=dict)
    interrupted: bool = False

    def __repr__(self) -> str:
        chains, draws = self.stats["lp"].shape
        names = ", ".join(as_dict(self.draws))
        return f"Result({chains} chains of {draws} draws of {names}; converged={self.converged})"

    def summary(self) -> Summary:
        """Moments, quantiles and diagnostics of every element, as a table that prints."""
        verdict = "Converged." if self.converged else "NOT CONVERGED."
        chains, draws = self.stats["lp"].shape
        divergences = int(self.stats["diverging"].sum())
        notes = [f"{verdict} {chains} chains of {draws} draws, {divergences} divergent.", *self.warnings]
        return summarise(as_dict(self.draws), notes)

    def to_arviz(self) -> Any:
        """An `InferenceData` under ArviZ 0.23, or a `DataTree` under ArviZ 1."""
        import arviz  # Takes seconds, which a run should not wait for.
        import xarray

        def dataset(tensors: dict[str, Tensor]) -> Any:
            variables: dict[str, Any] = {}
            coordinates: dict[str, range] = {}
            for name, values in tensors.items():
                axes = ["chain", "draw", *(f"{name}_dim_{axis}" for axis in range(values.dim() - 2))]
                variables[name] = axes, values.numpy(force=True)
                coordinates |= {axis: range(size) for axis, size in zip(axes, values.shape, strict=True)}
            return xarray.Dataset(variables, coordinates, {"inference_library": "torchmc"})

        groups = {"posterior": dataset(as_dict(self.draws)), "sample_stats": dataset(self.stats)}
        if arviz.__version__.startswith("0."):
            return arviz.InferenceData(**groups)
        return xarray.DataTree.from_dict(groups)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write plain tensors that load with `weights_only=True`. The file is replaced atomically."""
        write(path, "result", {item.name: getattr(self, item.name) for item in fields(self)})

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: torch.device | str = "cpu") -> "Result":
        """Read what `save` wrote, onto `device`."""
        return cls(**read(path, "result", device))
