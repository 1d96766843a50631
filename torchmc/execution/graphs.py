"""The graphs that ticks run on: the density seen through a bijection, and whole compiled ticks."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmc.cache import Cache
from torchmc.kernels import Kernel, Noise, Tuning
from torchmc.model.density import Density, agree
from torchmc.tracing import record, signature
from torchmc.trees import leaves, refill, structure
from torchmc_flows import Bijection, pull_back

_INDUCTOR_OPTIONS = {
    "size_asserts": False,  # The cache key fixes every shape and stride.
    "cpp.min_chunk_size": 8192,  # Waking a second thread costs more than a shorter loop does.
}
_UNTRACED_OPERATIONS = 2000


class LatentDensity(NamedTuple):
    """A density in latent space, with the size of its graph: operations, and numbers written."""

    density: Density
    operations: int = 0
    elements: int = 0


_LATENT: Cache[LatentDensity] = Cache()
_TICKS: Cache[Callable[..., Sequence[Tensor]]] = Cache()


def latent_density(density: Density, geometry: Bijection, position: Tensor) -> LatentDensity:
    """`density` pulled back through `geometry`, for batches shaped like `position`."""
    if density.key is None:
        return LatentDensity(
            Density(lambda latent: pull_back(geometry.forward, density, latent)[1:]), _UNTRACED_OPERATIONS
        )

    def evaluate(latent: Tensor, *tensors: Tensor) -> Sequence[Tensor]:
        model = replace(density, constants=tensors[: len(density.constants)])
        bijection = refill(geometry, tensors[len(density.constants) :])
        return pull_back(bijection.forward, model, latent)[1:]

    def build() -> LatentDensity:
        recording = record(evaluate, [position, *inputs])
        latent = Density(recording.graph(), recording.constants, recording.key)
        return LatentDensity(latent, len(recording.steps), recording.elements)

    inputs = [t.contiguous() for t in (*density.constants, *leaves(geometry))]
    key = density.key, structure(geometry), signature([position.contiguous(), *inputs])
    cached = _LATENT.get(key, build)
    constants = (*inputs, *cached.density.constants)
    return cached._replace(density=replace(cached.density, constants=constants))


def compiled_tick(
    kernel: Kernel, density: Density, state: Any, tuning: Tuning, noise: Noise
) -> Callable[..., Sequence[Tensor]]:
    """Inductor's build of one tick, from the leaves of `(noise, state, tuning, constants)`.

    It returns the stacked report and then the new state's leaves. Raises if the build fails, or if it
    disagrees with the eager tick.
    """
    example = noise, state, tuning, density.constants

    def tick(*tensors: Tensor) -> list[Tensor]:
        noise, state, tuning, constants = refill(example, tensors)
        state, report = kernel.tick(state, replace(density, constants=constants), tuning, noise)
        return [torch.stack(report, -1), *(t.contiguous() for t in leaves(state))]

    def build() -> Callable[..., Sequence[Tensor]]:
        from torch import _inductor  # These imports take a second that an eager run should not pay.
        from torch.fx.experimental.proxy_tensor import make_fx

        with torch.inference_mode(False), torch.no_grad():
            inputs: list[Any] = [t.clone(memory_format=torch.contiguous_format) for t in leaves(example)]
            compiled = _inductor.compile(make_fx(tick)(*inputs), inputs, _INDUCTOR_OPTIONS)
            if not agree(compiled(*inputs), tick(*inputs)):
                raise RuntimeError("the compiled tick gives other values than the eager one")
        return compiled

    key: Hashable = kernel, density.key
    return _TICKS.get(key, build)
