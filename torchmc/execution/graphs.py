"""The graphs that ticks run on: the density seen through a bijection, and whole compiled ticks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchmc.kernels import Kernel, Noise, Report, Tuning
from torchmc.model.cache import Cache
from torchmc.model.density import Density, matching, most
from torchmc.model.tracing import record, signature
from torchmc.trees import each, leaves, refill, structure
from torchmc_flows import Bijection, Point, pull_back

_INDUCTOR_OPTIONS = {
    "size_asserts": False,  # The cache key fixes every shape and stride.
    "cpp.min_chunk_size": 1024,  # Waking a second thread costs more than a shorter loop does.
}
_SMALL_PRODUCT = 4096
_ROUNDING_STEPS = 64

_LATENT: Cache[Density] = Cache()
_TICKS: Cache[Callable[..., Sequence[Tensor]]] = Cache()


def latent_density(density: Density, geometry: Bijection, position: Tensor) -> Density:
    """`density` pulled back through `geometry`, for batches shaped like `position`."""
    if density.key is None:
        return Density(lambda latent: pull_back(geometry.forward, density, latent)[1:])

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
    return replace(cached, constants=(*inputs, *map(Tensor.contiguous, cached.constants)))


def packed(point: Point, report: Report) -> Tensor:
    """All that is kept of a tick, as one row a chain: position, gradient, log density and report."""
    scalars = torch.stack([point.log_density, *report], -1)
    return torch.cat([point.position, point.gradient, scalars], -1)


def _small_product(left: Tensor, right: Tensor) -> Any:
    """A call to BLAS costs more than a small product does, and splits the fused loop in two."""
    return (
        (left[:, :, None] * right).sum(1) if len(left) * right.numel() <= _SMALL_PRODUCT else NotImplemented
    )


def in_place_tick(kernel: Kernel, density: Density, example: Any) -> Callable[..., Sequence[Tensor]]:
    """One tick, from the contiguous leaves of an `example` of `(noise, state, tuning, constants)`.

    It overwrites the state and returns the packed row. A state that it returned could have any strides,
    which the next tick would misread.
    """

    def tick(*tensors: Tensor) -> list[Tensor]:
        noise, old, tuning, constants = refill(example, tensors)
        new, report = kernel.tick(old, replace(density, constants=constants), tuning, noise)
        row = packed(new.point, report)
        for buffer, value in zip(leaves(old), [t.clone() for t in leaves(new)], strict=True):
            buffer.copy_(value)
        return [row]

    return tick


def compiled_tick(
    kernel: Kernel, density: Density, state: Any, tuning: Tuning, noise: Noise
) -> Callable[..., Sequence[Tensor]]:
    """Inductor's build of `in_place_tick`. Raises if it fails, or if it disagrees with the eager tick."""
    example = noise, state, tuning, density.constants
    tick = in_place_tick(kernel, density, example)

    def inputs() -> list[Any]:
        return leaves(each(owned, example))

    def outcome(function: Callable[..., Sequence[Tensor]], rounding: float = 0) -> list[Tensor]:
        tensors = inputs()
        moved = refill(example, tensors)[1]
        moved.point.log_density.mul_(1 + rounding)
        (row,) = function(*tensors)
        return [*row.tensor_split([width, 2 * width, 2 * width + 1], -1), *leaves(moved)]

    def faithful(compiled: Callable[..., Sequence[Tensor]]) -> bool:
        """Far from the posterior, rounding decides some chains' fate. Only their density is compared."""
        eager, built = outcome(tick), outcome(compiled)
        rounding = _ROUNDING_STEPS * torch.finfo(noise.normal.dtype).eps
        stable = matching(outcome(tick, rounding), eager) & matching(outcome(tick, -rounding), eager)
        position, gradient, log_density = built[:3]
        right_density = matching((position, log_density, gradient), density(position.contiguous()))
        return most(torch.where(stable, matching(built, eager), right_density))

    def build() -> Callable[..., Sequence[Tensor]]:
        from torch import _inductor  # These imports take a second that an eager run should not pay.
        from torch.fx.experimental.proxy_tensor import make_fx

        with torch.inference_mode(False), torch.no_grad():
            decompositions: Any = {torch.ops.aten.mm.default: _small_product}
            graph = make_fx(tick, decompositions, "fake", _allow_non_fake_inputs=True)(*inputs())
            compiled = _inductor.compile(graph, inputs(), _INDUCTOR_OPTIONS)
            if not faithful(compiled):
                raise RuntimeError("the compiled tick gives other values than the eager one")
        return compiled

    width = state.point.position.shape[1]
    return _TICKS.get((kernel, density.key, tuning.step.shape), build)


def owned(tensor: Tensor) -> Tensor:
    """A copy that a compiled tick may overwrite."""
    return tensor.clone(memory_format=torch.contiguous_format)
