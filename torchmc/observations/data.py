"""The observations, and the density of all their chains at once."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchmc.model.density import Density, Model, agree, over_chains
from torchmc.model.layout import as_tensor
from torchmc.model.tracing import Untraceable, record
from torchmc.torch_private import quiet_vmap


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

    def digest(self) -> str:
        content = b"".join(t.numpy(force=True).tobytes() for t in self.tensors)
        return f"{len(self)} with digest {hashlib.sha256(content).hexdigest()[:12]}"

    def structured(self, tensors: Any) -> Any:
        return dict(zip(self._names, tensors, strict=True)) if self._names else tensors[0]


class ObservedDensity:
    """`model` takes an observation as its first argument. Raises `Untraceable` if it cannot be batched."""

    def __init__(
        self, model: Model, observations: Observations, probe: Tensor, old: ObservedDensity | None = None
    ) -> None:
        """Unless its graph is that of `old`, it is checked against the model at the positions `probe`."""

        def evaluate(position: Tensor, *observation: Tensor) -> tuple[Tensor, Tensor]:
            args = observations.structured(observation), *model.args[1:]
            return model._replace(args=args).value_and_gradient(position)

        self._tensors = observations.tensors
        recording = record(evaluate, [probe[0], *(t[0] for t in self._tensors)])
        axes = 1, *[0] * len(self._tensors), *[None] * len(recording.constants)
        batched = quiet_vmap(over_chains(recording), in_dims=axes, out_dims=1)

        def function(rows: Tensor, *constants: Tensor) -> tuple[Tensor, ...]:
            grouped = rows.reshape(-1, len(constants[0]), rows.shape[-1])
            return tuple(t.flatten(0, 1) for t in batched(grouped, *constants))

        self.one = replace(Density.of(recording, function), key=f"{recording.key} by observation")
        if old and old.one.key == self.one.key:
            return
        try:
            faithful = agree(
                self.of(torch.zeros(1, dtype=torch.long, device="cpu"))(probe)[1:], model.one_by_one(probe)
            )
        except RuntimeError as cause:
            raise Untraceable(f"vmap failed: {cause}") from cause
        if not faithful:
            raise Untraceable("its recording gives other values than it does")

    def of(self, chosen: Tensor) -> Density:
        """The density of rows `[chain * n, d]`, where row `r` is of observation `chosen[r % n]`."""
        own = (t[chosen.to(t.device)] for t in self._tensors)
        return replace(self.one, constants=(*own, *self.one.constants))
