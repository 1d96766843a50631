"""Recordings that neither write in place nor depend on strides, as other array libraries need them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchmc.model.recording import Recording
from torchmc.model.tracing import Untraceable, record
from torchmc.torch_private import DispatchMode, core_decomposition

aten = torch.ops.aten
_STRIDED = aten.as_strided.default, aten.as_strided_scatter.default


def _places(base: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None = None) -> Tensor:
    """Where the elements of `base.as_strided(size, stride, offset)` lie in `base.flatten()`."""
    memory = torch.full((base.untyped_storage().nbytes() // base.itemsize,), -1, device=base.device)
    numbers = torch.arange(base.numel(), device=base.device).view(base.shape)
    memory.as_strided(base.shape, base.stride(), base.storage_offset()).copy_(numbers)
    places = memory.as_strided(size, stride, base.storage_offset() if offset is None else offset).clone()
    if (places < 0).any():
        raise Untraceable("it reads memory outside a tensor")
    return places


class _Rewriting(DispatchMode):
    """Turns strided views into indexing, and operators that are not `known` into simpler ones."""

    def __init__(self, known: Callable[[Any], bool]) -> None:
        super().__init__()
        self._known = known

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten.as_strided.default:
            return args[0].reshape(-1)[_places(*args)]
        if func is aten.as_strided_scatter.default:
            base, source, *window = args
            filled = base.reshape(-1).index_put((_places(base, *window),), source).view(base.shape)
            return base.new_empty_strided(base.shape, base.stride()).copy_(filled)
        if not self._known(func) and (decomposition := core_decomposition(func)):
            with self:
                if (result := decomposition(*args, **(kwargs or {}))) is not NotImplemented:
                    return result
        return func(*args, **(kwargs or {}))


def purified(recording: Recording, known: Callable[[Any], bool] = lambda _: True) -> Recording:
    """The same function, in `known` operators wherever torch can say how. Constants become inputs."""
    inputs = (*recording.inputs, *recording.constants)

    def functional(recording: Recording) -> Recording:
        if recording.pure:
            return recording
        graph = torch.func.functionalize(recording.graph())
        return record(lambda *tensors: graph(*tensors, *recording.constants), inputs)

    pure = functional(recording._replace(inputs=inputs, constants=()))
    if not any(step.operator in _STRIDED or not known(step.operator) for step in pure.steps):
        return pure
    graph = pure.graph()

    def rewritten(*tensors: Tensor) -> Sequence[Tensor]:
        with _Rewriting(known):
            return graph(*tensors, *pure.constants)

    return functional(record(rewritten, inputs))
