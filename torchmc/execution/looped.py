"""A density with long Python loops, which XLA runs as loops. To any recording, it is a single operator."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
lazy import jax

from torchmc.execution import xla
from torchmc.execution.loops import find_loops
from torchmc.execution.operators import Array, has_rule
from torchmc.execution.purity import purified
from torchmc.model.cache import Cache
from torchmc.model.density import Density, vmapped
from torchmc.model.recording import Recording

# From this length, the graphs of a run take longer to prepare unrolled than XLA takes to start.
_LONG = 1000
_MOST_OUTSIDE_LOOPS = 0.5
_MANY_CONSTANTS = 8
_ROWS = 8  # That one call evaluates.


class _Program:
    """A loop over data has a constant for each turn, so constants of one kind are passed as one stack."""

    def __init__(self, recording: Recording) -> None:
        kinds = defaultdict(list)
        for number, constant in enumerate(recording.constants):
            kinds[constant.shape, constant.dtype].append(number)
        self.groups = [group for group in kinds.values() if len(group) >= _MANY_CONSTANTS]
        self.groups += [
            [number] for group in kinds.values() if len(group) < _MANY_CONSTANTS for number in group
        ]
        self._recording = purified(recording, has_rule)
        self._loops = find_loops(self._recording)
        steps, self._call = self._recording.steps, None
        outside = len(steps) - sum(loop.stop - loop.start for loop in self._loops)
        self.suits = outside < _MOST_OUTSIDE_LOOPS * len(steps) and all(
            has_rule(step.operator) for step in steps
        )

    def traced(self, positions: Array, stacks: Sequence[Array]) -> list[Array]:
        rows = {
            n: xla.Row(stack, row)
            for group, stack in zip(self.groups, stacks, strict=True)
            for row, n in enumerate(group)
        }
        constants = [
            *(rows[number] for number in range(len(rows))),
            *(t.numpy() for t in self._recording.constants),
        ]
        return jax.vmap(lambda position: xla.evaluate(self._recording, [position, *constants], self._loops))(
            positions
        )

    def __call__(self, positions: Tensor, stacks: Sequence[Tensor]) -> tuple[Tensor, ...]:
        padded = torch.nn.functional.pad(positions, (0, 0, 0, -len(positions) % _ROWS)).numpy()
        arrays = [t.numpy() for t in stacks]
        call: Callable[..., list[Array]] = self._call or xla.compiled(self.traced, padded[:_ROWS], arrays)
        self._call = call  # type: ignore[assignment]
        parts = [call(padded[start : start + _ROWS], arrays) for start in range(0, len(padded), _ROWS)]
        return tuple(
            torch.tensor(np.concatenate(column)[: len(positions)], device="cpu")
            for column in zip(*parts, strict=True)
        )


_BUILT: Cache[_Program] = Cache(8)
_IN_USE: weakref.WeakValueDictionary[str, _Program] = weakref.WeakValueDictionary()


@functools.cache
def _operator() -> Callable[..., tuple[Tensor, ...]]:
    torch.library.define(
        "torchmc::looped", "(Tensor positions, Tensor[] stacks, str key) -> (Tensor, Tensor)"
    )
    torch.library.impl(
        "torchmc::looped", "cpu", lambda positions, stacks, key: _IN_USE[key](positions, stacks)
    )
    operator = torch.ops.torchmc.looped.default
    xla.CUSTOM[operator] = lambda positions, stacks, key: _IN_USE[key].traced(positions, stacks)
    return operator


def looped_if_long(recording: Recording) -> Density:
    """The recording of one point as a density of many."""
    if len(recording.steps) < _LONG or recording.inputs[0].device.type != "cpu" or not xla.installed():
        return vmapped(recording)
    program = _IN_USE[recording.key] = _BUILT.get(
        recording.key, lambda: _IN_USE.get(recording.key) or _Program(recording)
    )
    if not program.suits:
        return vmapped(recording)
    key, constants = recording.key, recording.constants

    def function(positions: Tensor, *stacks: Tensor, held: _Program = program) -> tuple[Tensor, ...]:
        return _operator()(positions, stacks, key)

    stacks = tuple(torch.stack([constants[number] for number in group]) for group in program.groups)
    return Density(
        function, stacks, f"{key} looped", elements=recording.elements, looped=len(recording.steps)
    )
