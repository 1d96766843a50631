"""Recordings as JAX functions, compiled by XLA for the CPU. It needs the `xla` extra.

JAX is imported on first use, and gets a CPU client of our own. Its global one would start every backend, GPUs
included, and fix settings that the user has yet to choose.
"""

import functools
import importlib.util
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
lazy import jax
lazy from jax import numpy as jnp
lazy from jax.experimental.xla_metadata import xla_metadata_call
lazy from jaxlib import xla_client

from torchmc.execution.loops import Carried, Local, Loop, Varying
from torchmc.execution.operators import Array, apply, name_of
from torchmc.model.recording import Recording, Slot, filled, slots_in

_OPTIONS: dict[str, Any] = {"xla_cpu_multi_thread_eigen": False}  # Each core has chains of its own.
_MOST_REPEATED = 8  # Operations.
# Operators of our own, as functions of the operator's arguments.
CUSTOM: dict[Any, Callable[..., list[Array]]] = {}


@functools.cache
def installed() -> bool:
    return importlib.util.find_spec("jax") is not None


@functools.cache
def _device() -> Any:
    stream = np.random.get_state()  # Importing JAX draws from it.
    importlib.import_module("jax")
    np.random.set_state(stream)
    return xla_client.make_cpu_client(asynchronous=False).local_devices()[0]


def calls_lapack(recording: Recording) -> bool:
    return any(
        "linalg" in (name := name_of(step.operator)) and "norm" not in name for step in recording.steps
    )


def compiled(function: Callable[..., Any], *example: Any, one_kernel: bool = False) -> Callable[..., Any]:
    """`function`, built for NumPy arrays like `example`.

    As `one_kernel`, it is spared the dispatch of each operation, but cannot call a library.
    """
    options, device = _OPTIONS, _device()
    if one_kernel:
        function = xla_metadata_call(function, xla_cpu_small_call=True, inlineable=False)
        options = options | {"xla_cpu_experimental_ynn_fusion_type": ""}
    here = jax.sharding.make_single_device_sharding(device)
    with jax.enable_x64(True), jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        build = jax.jit(function, in_shardings=here, out_shardings=here).lower(*example).compile(options)

    def call(*arrays: Any) -> Any:
        with jax.enable_x64(True), jax.debug_nans(False), jax.debug_infs(False), jax.transfer_guard("allow"):
            return build(*arrays)

    return call


def resident(tensors: Sequence[torch.Tensor]) -> list[Array]:
    """Arrays that many calls can read without converting them again."""
    with jax.enable_x64(True), jax.transfer_guard("allow"):
        return jax.device_put([t.numpy() for t in tensors], _device())


class _Library:
    """What the rules see as `xp`."""

    def __getattr__(self, name: str) -> Any:
        if name == "special":
            return importlib.import_module("jax.scipy.special")
        return jax.lax if name == "lax" else getattr(jnp, name)


class Row(NamedTuple):
    """`stacked[index]`, not yet taken out, so that a later loop over many such rows reads them in place."""

    stacked: Array
    index: int  # type: ignore[assignment]


def _taken(value: Any) -> Array:
    return value.stacked[value.index] if isinstance(value, Row) else value


def _stacked(values: Sequence[Any]) -> Array:
    pieces = []
    for _, group in itertools.groupby(
        values, lambda value: id(value.stacked if isinstance(value, Row) else value)
    ):
        rows = list(group)
        if not isinstance(rows[0], Row):
            pieces.append(jnp.broadcast_to(rows[0], (len(rows), *rows[0].shape)))
            continue
        indices = np.array([row.index for row in rows])
        if len(steps := set(np.diff(indices).tolist())) > 1 or steps - {1, -1}:
            pieces.append(rows[0].stacked[indices])
        else:
            pieces.append(rows[0].stacked[indices.min() : indices.max() + 1][:: steps.pop() if steps else 1])
    return jnp.concatenate(pieces)


def _step(operator: Any, kinds: Any, args: tuple, kwargs: tuple, fill: Callable[[Any], Any]) -> list[Array]:
    if operator in CUSTOM:
        return CUSTOM[operator](*filled(args, fill))
    return apply(_Library(), operator, kinds, filled(args, fill), dict(filled(kwargs, fill)))


def _worth_storing(recording: Recording) -> set[int]:
    """XLA would rather repeat a step in each of its readers, so a recurrence's code grows without bound."""
    sources = [{slot.source for slot in slots_in(step[1:3])} for step in recording.steps]
    readers, stored, work = Counter(itertools.chain(*sources)), set(), {-1: 0}
    for index, step in enumerate(recording.steps):
        work[index] = (not step.operator.is_view) + sum(work[source] for source in sources[index])
        if work[index] >= _MOST_REPEATED and readers[index] > 1 and len(step.kinds) == 1:
            stored.add(index)
            work[index] = 0
    return stored


def _scan(
    recording: Recording, loop: Loop, values: dict[int, Any], wanted: set[Local], stored: set[int]
) -> dict[Local, Array]:
    """The `wanted` results of every turn, stacked."""
    operands: dict[type, list[Any]] = defaultdict(list)
    for _, args, kwargs in loop.body:
        filled((args, kwargs), lambda operand: operands[type(operand)].append(operand))
    carried, varying = list(dict.fromkeys(operands[Carried])), {id(t): t for t in operands[Varying]}
    fixed = {slot: _taken(values[slot.source][slot.part]) for slot in operands[Slot]}

    def turn(lagged: list[list[Array]], items: dict[int, Array]) -> tuple[list[list[Array]], list[Array]]:
        results: list[list[Array]] = []

        def fill(operand: Any) -> Any:
            match operand:
                case Slot():
                    return fixed[operand]
                case Local(place, part):
                    return results[place][part]
                case Carried():
                    return lagged[carried.index(operand)][0]
                case Varying():
                    return items[id(operand)]
            return operand

        for place, (operator, args, kwargs) in enumerate(loop.body):
            results.append(_step(operator, recording.steps[loop.start + place].kinds, args, kwargs, fill))
            if loop.stop - len(loop.body) + place in stored:
                results[-1] = jax.lax.optimization_barrier(results[-1])
        later = [[*queue[1:], fill(source)] for queue, (source, _) in zip(lagged, carried, strict=True)]
        return later, list(map(fill, sorted(wanted)))

    def sequence(column: tuple[Any, ...]) -> Array:
        slots = type(column[0]) is Slot
        return _stacked([values[source][part] for source, part in column]) if slots else np.array(column)

    first = [[_taken(values[source][part]) for source, part in initial] for _, initial in carried]
    items = {key: sequence(operand.values) for key, operand in varying.items()}
    return dict(zip(sorted(wanted), jax.lax.scan(turn, first, items, loop.turns)[1], strict=True))


def evaluate(recording: Recording, inputs: Sequence[Array | Row], loops: Sequence[Loop] = ()) -> list[Array]:
    """A pure `recording` of `inputs`, constants included, with each of its `loops` run as one."""
    values: dict[int, Any] = {-1: inputs}

    def fill(operand: Any) -> Any:
        return _taken(values[operand.source][operand.part]) if type(operand) is Slot else operand

    stored = _worth_storing(recording)

    def run(steps: range) -> None:
        for index in steps:
            operator, args, kwargs, _, kinds = recording.steps[index]
            axis = args[1] if len(args) > 1 else 0
            if loops and name_of(operator) == "stack":
                rows = _stacked([values[source][part] for source, part in args[0]])
                values[index] = [jnp.moveaxis(rows, 0, axis).astype(fill(args[0][0]).dtype)]
            elif loops and name_of(operator) == "unbind":
                rows = jnp.moveaxis(fill(args[0]), axis, 0)
                values[index] = [Row(rows, number) for number in range(len(rows))]
            else:
                values[index] = _step(operator, kinds, args, kwargs, fill)
            if index in stored:
                values[index] = [jax.lax.optimization_barrier(_taken(part)) for part in values[index]]

    done = 0
    for loop in loops:
        run(range(done, loop.start))
        later = set(slots_in((recording.results, *(step[1:3] for step in recording.steps[loop.stop :]))))
        read = {
            slot: divmod(slot.source - loop.start, len(loop.body))
            for slot in later
            if loop.start <= slot.source < loop.stop
        }
        stacks = _scan(
            recording, loop, values, {Local(place, slot.part) for slot, (_, place) in read.items()}, stored
        )
        for slot, (number, place) in read.items():
            values.setdefault(slot.source, {})[slot.part] = Row(stacks[Local(place, slot.part)], number)
        done = loop.stop
    run(range(done, len(recording.steps)))
    return list(map(fill, recording.results))
