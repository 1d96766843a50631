"""The observations, and the density of all their chains at once."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchmc.model.agreement import same_density
from torchmc.model.density import Density, Model, over_chains
from torchmc.model.layout import as_tensor
from torchmc.model.route import Care, Route, without_walls
from torchmc.model.tracing import Untraceable, record
from torchmc.torch_private import quiet_vmap
from torchmc.trees import joined
from torchmc_flows import Point

_CHECKED_ROWS = 3


class Observations:
    """A tensor, or a dict of them, with one row for each posterior."""

    def __init__(self, given: Any) -> None:
        self._names = list(given) if isinstance(given, Mapping) else None
        parts = given.values() if isinstance(given, Mapping) else [given]
        tensors = (as_tensor(part, "observations") for part in parts)
        self.tensors = [t.clone() if t.is_inference() else t for t in tensors]
        lengths = {t.shape[:1] for t in self.tensors}
        if len(lengths) != 1 or lengths & {(), (0,)}:
            shapes = [tuple(t.shape) for t in self.tensors]
            raise ValueError(
                f"observations must share a leading axis of at least one row; got shapes {shapes}."
            )

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, index: int) -> Any:
        return self.structured([t[index] for t in self.tensors])

    def likely_sound(self, count: int) -> list[int]:
        """Up to `count` rows to begin with: spread over those with no NaN, or else over all."""
        gaps = torch.stack([t.isnan().reshape(len(t), -1).any(1).cpu() for t in self.tensors]).any(0)
        rows = (~gaps | gaps.all()).nonzero().flatten().tolist()
        return rows[:: math.ceil(len(rows) / count)]

    def digest(self) -> str:
        content = b"".join(t.numpy(force=True).tobytes() for t in self.tensors)
        return f"{len(self)} with digest {hashlib.sha256(content).hexdigest()[:12]}"

    def structured(self, tensors: Any) -> Any:
        return dict(zip(self._names, tensors, strict=True)) if self._names else tensors[0]


class ObservedDensity:
    """For a model whose first argument is an observation. Raises `Untraceable` if it cannot be batched."""

    def __init__(
        self, route: Route, observations: Observations, first: int, probe: Tensor, old: ObservedDensity | None
    ) -> None:
        """`route` is that of observation `first`. A graph unlike `old`'s is checked at `probe`."""
        if route.care.catches:
            raise Untraceable("it handles failed checks itself")
        self._tensors = observations.tensors
        self._care: Care = old._care if old else route.care
        self.one = self._recorded(route.model, observations, first, probe[0])
        if old and old.one.key == self.one.key:
            return
        # Rows may differ in what they mask, so some others are held to the model too.
        rows = [first, *range(0, len(observations), math.ceil(len(observations) / _CHECKED_ROWS))]
        models = (route.model._replace(args=(observations[row], *route.model.args[1:])) for row in rows)
        position = probe[torch.arange(len(rows), device=probe.device) % len(probe)]
        direct = Point(
            position, *joined(*(m.one_by_one(at[None]) for m, at in zip(models, position, strict=True)))
        )
        if not self._reproduces(rows, direct) or not all(t.isfinite().all() for t in self._tensors):
            self._care = self._care._replace(drops_nan=True)  # Another row may need what the first does not.
            self.one = self._recorded(route.model, observations, first, probe[0])
            if not self._reproduces(rows, direct):
                raise Untraceable("its recording gives other values than it does")

    def _reproduces(self, rows: list[int], direct: Point) -> bool:
        try:
            return same_density(self.of(torch.tensor(rows, device="cpu"))(direct.position), direct)
        except RuntimeError as cause:
            raise Untraceable(f"vmap failed: {cause}") from cause

    def _recorded(self, model: Model, observations: Observations, first: int, position: Tensor) -> Density:
        def evaluate(position: Tensor, *observation: Tensor) -> tuple[Tensor, Tensor]:
            args = observations.structured(observation), *model.args[1:]
            return self._care.evaluate(model._replace(args=args), position)

        recording = record(evaluate, [position, *(t[first] for t in self._tensors)])
        axes = 1, *[0] * len(self._tensors), *[None] * len(recording.constants)
        batched = quiet_vmap(over_chains(recording), in_dims=axes, out_dims=1)

        def function(rows: Tensor, *constants: Tensor) -> tuple[Tensor, ...]:
            grouped = rows.reshape(-1, len(constants[0]), rows.shape[-1])
            return tuple(t.flatten(0, 1) for t in batched(grouped, *constants))

        return replace(Density.of(recording, without_walls(function)), key=f"{recording.key} by observation")

    def of(self, chosen: Tensor) -> Density:
        """The density of rows `[chain * n, d]`, where row `r` is of observation `chosen[r % n]`."""
        own = (t[chosen.to(t.device)] for t in self._tensors)
        return replace(self.one, constants=(*own, *self.one.constants))
