"""Blocks of ticks as one XLA loop, with a share of the chains on each core."""

import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor
lazy import jax
lazy from jax import numpy as jnp

from torchmc.execution import xla
from torchmc.execution.operators import Array, Untranslatable, has_rule
from torchmc.execution.purity import purified
from torchmc.execution.ticks import Inputs, Runner, faithful, flat_tick, owned
from torchmc.kernels import Kernel, Noise
from torchmc.model.cache import Cache
from torchmc.model.density import Density
from torchmc.model.tracing import record
from torchmc.trees import each, leaves, refill

_FEWEST_CHAINS = 4  # On a core.
_LONGEST_CALL, _CALL_ELEMENTS = 64, 2**19  # A call's buffers have a fixed length, however few ticks it runs.
_THREADED_ELEMENTS = 2**19  # Less work than this is done before a thread has started.


def _shares(kernel: Kernel, density: Density, chains: int) -> int:
    if not (kernel.independent and density.for_chains):
        return 1
    most = min(torch.get_num_threads(), chains // _FEWEST_CHAINS)
    return max((count for count in range(1, most + 1) if chains % count == 0), default=1)


class _Packing:
    """Tensors `[chain, ...]` as one matrix for each dtype, as each argument of a call costs microseconds."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._shapes = [t.shape[1:] for t in tensors]
        dtypes = dict.fromkeys(t.dtype for t in tensors)
        self._groups = [[n for n, t in enumerate(tensors) if t.dtype == dtype] for dtype in dtypes]

    def packed(self, xp: Any, arrays: Sequence[Array]) -> list[Array]:
        return [
            xp.concatenate([arrays[n].reshape(len(arrays[n]), -1) for n in group], 1)
            for group in self._groups
        ]

    def unpacked(self, matrices: Sequence[Array]) -> list[Array]:
        arrays: dict[int, Array] = {}
        for group, matrix in zip(self._groups, matrices, strict=True):
            ends = itertools.pairwise([0, *itertools.accumulate(self._shapes[n].numel() for n in group)])
            arrays |= {
                n: matrix[:, a:b].reshape(len(matrix), *self._shapes[n])
                for n, (a, b) in zip(group, ends, strict=True)
            }
        return [arrays[number] for number in range(len(arrays))]


class _XLATicks:
    """The build of one share's ticks. A step size for each chain is shared out with the state."""

    def __init__(self, kernel: Kernel, density: Density, noise: Noise, inputs: Inputs, shares: int) -> None:
        self._shares, self._own = shares, len(noise.normal) // shares
        example = each(lambda t: owned(t[: self._own]), (noise.normal, inputs.state))
        tuning = each(lambda t: owned(t[: self._own] if t.dim() else t), inputs.tuning)
        share = self._share_of(density, example[1])
        job = (
            Noise(example[0], owned(noise.uniform[:, : self._own])),
            Inputs(example[1], tuning, share.constants),
        )
        recording = purified(
            record(flat_tick(kernel, share, *job), leaves(job)), lambda op: has_rule(op) or op in xla.CUSTOM
        )
        extra = [t.numpy() for t in recording.constants]
        self._fixed = list(recording.inputs[len(leaves(job)) :])
        self._packing, self._width = (
            _Packing(leaves(example[1])),
            recording.kind(recording.results[0]).shape[1],
        )
        self._length = max(1, min(_LONGEST_CALL, _CALL_ELEMENTS // (self._own * self._width)))
        self._work = share.elements + self._own * (share.looped + 20 * self._width)
        self._resident: tuple[Any, list[Array]] = None, []

        def run(
            count: Array,
            normal: Array,
            uniform: Array,
            packed: list[Array],
            tuning: list[Array],
            constants: list[Array],
        ) -> Any:
            def tick(number: Array, carried: tuple[list[Array], Array]) -> tuple[list[Array], Array]:
                state, rows = carried
                row, *state = xla.evaluate(
                    recording, [normal[number], uniform[number], *state, *tuning, *constants, *extra]
                )
                return state, jax.lax.dynamic_update_index_in_dim(rows, row, number, 0)

            blank = jnp.zeros((self._length, self._own, self._width), normal.dtype)
            state, rows = jax.lax.fori_loop(0, count, tick, (self._packing.unpacked(packed), blank))
            return self._packing.packed(jnp, state), rows

        noises = [t.expand(self._length, *t.shape).numpy() for t in job[0]]
        packed = self._packing.packed(np, [t.numpy() for t in leaves(example[1])])
        constants = [t.numpy() for t in (*share.constants, *self._fixed)]
        self._call = xla.compiled(
            run,
            np.int32(0),
            *noises,
            packed,
            [t.numpy() for t in tuning],
            constants,
            one_kernel=not (xla.calls_lapack(recording) or density.looped),
        )

    def _share_of(self, density: Density, state: Any) -> Density:
        return (
            density.for_chains(state.point.position[: self._own])
            if self._shares > 1 and density.for_chains
            else density
        )

    def runner(self, density: Density) -> Runner:
        def run(inputs: Inputs, noises: Noise) -> tuple[Any, Tensor]:
            # Another thread may be running other data through this build, so the pair is read and set as one.
            owner, constants = self._resident
            if owner is not inputs.constants:
                constants = xla.resident([*self._share_of(density, inputs.state).constants, *self._fixed])
                self._resident = inputs.constants, constants
            return self._run(inputs, noises, constants)

        return run

    def _run(self, inputs: Inputs, noises: Noise, constants: list[Array]) -> tuple[Any, Tensor]:
        normal, uniform = (t.numpy() for t in noises)
        ticks, chains, _ = normal.shape
        packed, tuning = (
            self._packing.packed(np, [t.numpy() for t in leaves(inputs.state)]),
            [t.numpy() for t in inputs.tuning],
        )
        rows = torch.empty(ticks, chains, self._width, dtype=noises.normal.dtype, device="cpu")
        written = rows.numpy()

        def run_share(number: int) -> None:
            own = slice(number * self._own, (number + 1) * self._own)
            state, tuned = [matrix[own] for matrix in packed], [t[own] if t.ndim else t for t in tuning]
            for start in range(0, ticks, self._length):
                part, count = slice(start, start + self._length), min(self._length, ticks - start)
                noise = (self._padded(t) for t in (normal[part, own], uniform[part, :, own]))
                state, block = self._call(np.int32(count), *noise, state, tuned, constants)
                written[part, own] = np.asarray(block)[:count]
            for matrix, new in zip(packed, state, strict=True):
                matrix[own] = np.asarray(new)

        if self._shares > 1 and ticks * self._work > _THREADED_ELEMENTS:
            with ThreadPoolExecutor(self._shares - 1) as pool:
                others = pool.map(run_share, range(1, self._shares))
                run_share(0)
                list(others)
        else:
            for number in range(self._shares):
                run_share(number)
        state = (torch.from_numpy(np.ascontiguousarray(array)) for array in self._packing.unpacked(packed))
        return refill(inputs.state, state), rows

    def _padded(self, noise: np.ndarray) -> np.ndarray:
        if len(noise) == self._length:
            return noise
        padded = np.empty((self._length, *noise.shape[1:]), noise.dtype)
        padded[: len(noise)] = noise
        return padded


_BUILT: Cache[_XLATicks | None] = Cache()


def xla_ticks(kernel: Kernel, density: Density, noise: Noise, inputs: Inputs) -> Runner | None:
    """None if an operator has no rule. Raises if the build fails, or disagrees with the eager tick."""
    shares = _shares(kernel, density, len(noise.normal))

    def build() -> _XLATicks | None:
        with torch.inference_mode(False), torch.no_grad():
            try:
                built = _XLATicks(kernel, density, noise, inputs, shares)
            except Untranslatable:
                return None
            if not faithful(built.runner(density), kernel, density, noise, inputs):
                raise RuntimeError("the compiled tick gives other values than the eager one")
        return built

    built = _BUILT.get((kernel, density.key, inputs.tuning.step.shape, shares), build)
    return built.runner(density) if built else None
