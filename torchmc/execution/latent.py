"""The graph that ticks run on: the density seen through a bijection."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from torchmc.model.cache import Cache
from torchmc.model.density import Density
from torchmc.model.tracing import record, signature
from torchmc.trees import leaves, refill, structure
from torchmc_flows import Basis, Bijection, Composed, Linear, PerObservation, pull_back

_LATENT: Cache[Density] = Cache()


def _multiplied_out(geometry: Any) -> Bijection:
    if isinstance(geometry, Composed):
        return Composed(*map(_multiplied_out, geometry))
    dense = isinstance(geometry, Linear) and 2 * len(geometry.stretch) > len(geometry.scale)
    return Basis.of(geometry) if dense else geometry


def latent_density(density: Density, geometry: Bijection, position: Tensor) -> Density:
    """`density` pulled back through `geometry`, for batches shaped like `position`."""
    if density.key is None:
        return Density(lambda latent: pull_back(geometry.forward, density, latent)[1:])

    geometry = _multiplied_out(geometry)

    def evaluate(latent: Tensor, *tensors: Tensor) -> Sequence[Tensor]:
        model = replace(density, constants=tensors[: len(density.constants)])
        bijection = refill(geometry, tensors[len(density.constants) :])
        return pull_back(bijection.forward, model, latent)[1:]

    def build() -> Density:
        recording = record(evaluate, [position, *inputs])
        return Density.of(recording, recording.graph())

    inputs = [t.contiguous() for t in (*density.constants, *leaves(geometry))]
    key = density.key, structure(geometry), signature([position.contiguous(), *inputs])
    cached = _LATENT.get(key, build)
    constants = (*inputs, *map(Tensor.contiguous, cached.constants))
    # Rows of many observations cannot be shared out at will.
    for_chains = None if isinstance(geometry, PerObservation) else partial(latent_density, density, geometry)
    return replace(cached, constants=constants, looped=density.looped, for_chains=for_chains)
