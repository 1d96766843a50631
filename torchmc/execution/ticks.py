"""The ways to run one kernel's tick: eagerly, transcribed to NumPy, or compiled.

Each is a `Runner`, and is checked against the eager tick before it is used.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmc.execution.transcript import is_small, transcribe
from torchmc.kernels import Kernel, Noise, Tuning
from torchmc.model.agreement import matching, matching_heights, most
from torchmc.model.cache import Cache
from torchmc.model.density import Density, warn_of_failure
from torchmc.torch_private import inductor_compile
from torchmc.trees import each, leaves, refill

_INDUCTOR_OPTIONS = {
    "size_asserts": False,  # The cache key fixes every shape and stride.
    "cpp.min_chunk_size": 1024,  # Waking a second thread costs more than a shorter loop does.
    "cpp.vec_isa_ok": True,  # Trial builds would double the first compilation; ticks are checked anyway.
}
_SMALL_PRODUCT = 4096
_ROUNDING_STEPS = 64


class Inputs(NamedTuple):
    """What a tick reads besides its noise. `constants` are those of the latent density."""

    state: Any
    tuning: Tuning
    constants: tuple[Tensor, ...]


# From the noise of each tick along a leading axis, it gives the last state,
# and `[tick, chain, :]` a row of position, gradient, log density and report.
Runner = Callable[[Inputs, Noise], tuple[Any, Tensor]]
# From the contiguous leaves of a noise and `Inputs`, it overwrites the state and returns the row.
InPlace = Callable[..., Sequence[Tensor]]

_COMPILED: Cache[InPlace] = Cache()
_TRANSCRIBED: Cache[Runner | None] = Cache()


def owned(tensor: Tensor) -> Tensor:
    """A copy that an in-place tick may overwrite."""
    return tensor.clone(memory_format=torch.contiguous_format)


def ticks_of(noises: Noise) -> Iterator[Noise]:
    return map(Noise, noises.normal.unbind(), noises.uniform.unbind(), strict=True)


def once(noise: Noise) -> Noise:
    return Noise(noise.normal[None], noise.uniform[None])


def _tick(kernel: Kernel, density: Density, noise: Noise, inputs: Inputs) -> tuple[Any, Tensor]:
    state, report = kernel.tick(
        inputs.state, replace(density, constants=inputs.constants), inputs.tuning, noise
    )
    scalars = torch.stack([state.point.log_density, *report], -1)
    return state, torch.cat([state.point.position, state.point.gradient, scalars], -1)


def eagerly(kernel: Kernel, density: Density, inputs: Inputs, noises: Noise) -> tuple[Any, Tensor]:
    state, rows = inputs.state, []
    for noise in ticks_of(noises):
        state, row = _tick(kernel, density, noise, inputs._replace(state=state))
        rows.append(row)
    return state, torch.stack(rows)


def in_place_tick(kernel: Kernel, density: Density, noise: Noise, inputs: Inputs) -> InPlace:
    """A state that it returned could have any strides, which the next tick would misread."""
    example = noise, inputs

    def tick(*tensors: Tensor) -> list[Tensor]:
        noise, old = refill(example, tensors)
        new, row = _tick(kernel, density, noise, old)
        for buffer, value in zip(leaves(old.state), [t.clone() for t in leaves(new)], strict=True):
            buffer.copy_(value)
        return [row]

    return tick


def in_place(tick: InPlace, inputs: Inputs, noises: Noise) -> tuple[Any, Tensor]:
    state = each(owned, inputs.state)
    rest = leaves(inputs._replace(state=state))
    return state, torch.stack([tick(*noise, *rest)[0] for noise in ticks_of(noises)])


def faithful(runner: Runner, kernel: Kernel, density: Density, noise: Noise, inputs: Inputs) -> bool:
    """Far from the posterior, rounding decides some chains' fate. Only their density is compared."""
    width = inputs.state.point.position.shape[1]

    def outcome(run: Runner, rounding: float = 0) -> list[Tensor]:
        start = each(owned, inputs.state)
        start.point.log_density.mul_(1 + rounding)
        state, (row,) = run(inputs._replace(state=start), once(noise))
        return [*row.tensor_split([width, 2 * width, 2 * width + 1], -1), *leaves(state)]

    def alike(first: Sequence[Tensor], second: Sequence[Tensor]) -> Tensor:
        return matching(first, second) & matching_heights(first[2].flatten(), second[2].flatten())

    plain = partial(eagerly, kernel, density)
    eager, built = outcome(plain), outcome(runner)
    if (same := alike(built, eager)).all():
        return True
    rounding = _ROUNDING_STEPS * torch.finfo(noise.normal.dtype).eps
    stable = matching(outcome(plain, rounding), eager) & matching(outcome(plain, -rounding), eager)
    position, log_density, gradient = density(built[0].contiguous())
    return most(torch.where(stable, same, alike(built[:3], (position, gradient, log_density))))


def flat_tick(kernel: Kernel, density: Density, noise: Noise, inputs: Inputs) -> Callable[..., list[Tensor]]:
    """From the leaves of a noise and inputs like these, to the row and the leaves of the new state."""

    def tick(*tensors: Tensor) -> list[Tensor]:
        state, row = _tick(kernel, density, *refill((noise, inputs), tensors))
        return [row, *leaves(state)]

    return tick


def transcribed(kernel: Kernel, density: Density, noise: Noise, inputs: Inputs) -> Runner | None:
    """None if the tick cannot be repeated faithfully from a recording."""
    tick = flat_tick(kernel, density, noise, inputs)

    def build() -> Runner | None:
        try:
            bind = transcribe(tick, leaves(each(owned, (noise, inputs))), len(leaves((noise, inputs.state))))
            runner = partial(_from_transcript, bind)
            if not faithful(runner, kernel, density, noise, inputs):
                raise RuntimeError("it gives other values than the eager tick")
        except Exception as cause:
            eagerly(kernel, density, inputs, once(noise))  # If the fault is the tick's own, this raises it.
            warn_of_failure("eagerly, as the translation to NumPy", cause)
            return None
        return runner

    return _TRANSCRIBED.get((kernel, density.key, inputs.tuning.step.shape), build)


def _from_transcript(bind: Callable[..., Any], inputs: Inputs, noises: Noise) -> tuple[Any, Tensor]:
    def passed(tensors: Sequence[Tensor]) -> list[Any]:
        return [t.numpy() if is_small(t) else t for t in tensors]

    tick, rows = bind(*leaves(inputs[1:])), []
    state = passed([t.contiguous() for t in leaves(inputs.state)])
    with np.errstate(all="ignore"):
        for noise in ticks_of(noises):
            row, *state = tick(*passed(noise), *state)
            rows.append(row)
    tensors = (owned(torch.as_tensor(values, device="cpu")) for values in state)
    return refill(inputs.state, tensors), torch.stack([torch.as_tensor(row, device="cpu") for row in rows])


def _small_product(left: Tensor, right: Tensor) -> Any:
    """A call to BLAS costs more than a small product does, and splits the fused loop in two."""
    return (
        (left[:, :, None] * right).sum(1) if len(left) * right.numel() <= _SMALL_PRODUCT else NotImplemented
    )


def compiled_tick(kernel: Kernel, density: Density, noise: Noise, inputs: Inputs) -> InPlace:
    """Inductor's build of `in_place_tick`. Raises if it fails, or if it disagrees with the eager tick."""

    def build() -> InPlace:
        with torch.inference_mode(False), torch.no_grad():
            example = each(owned, (noise, inputs))
            decompositions = {torch.ops.aten.mm.default: _small_product}
            tick = in_place_tick(kernel, density, *example)
            compiled = inductor_compile(tick, leaves(example), decompositions, _INDUCTOR_OPTIONS)
            if not faithful(partial(in_place, compiled), kernel, density, *example):
                raise RuntimeError("the compiled tick gives other values than the eager one")
        return compiled

    return _COMPILED.get((kernel, density.key, inputs.tuning.step.shape), build)
