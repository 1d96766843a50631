"""Record the tensor operations that a function performs on its inputs.

Recording costs about one ordinary call, so a model is recorded afresh on every public call. Whatever
does not depend on the inputs (data, weights, closures) comes out as `constants`, and every Python
number and branch taken shows in `key`. Equal keys therefore mean equal graphs, never a stale one.
"""

import hashlib
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchmc.model.recording import (
    Kind,
    Recording,
    Slot,
    Step,
    is_pure,
    with_rows_stacked,
    without_dead_steps,
)
from torchmc.torch_private import INDEX_PUT_IMPL, DispatchMode, mutates, storage_id, tree_leaves

aten = torch.ops.aten
_PUTTING = {aten.index_put.default, aten.index_put_.default, INDEX_PUT_IMPL}
_INDEXING = {aten.index.Tensor, *_PUTTING}
# vmap has rules only for the copying forms of these.
_COPYING = {aten.scatter_.value: aten.scatter.value, aten.scatter_.src: aten.scatter.src}
_REWRITABLE = [
    "add",
    "sub",
    "mul",
    "div",
    "neg",
    "exp",
    "log",
    "log1p",
    "relu",
    "clamp_min",
    "fill",
    "masked_fill",
    "bitwise_and",
    "logical_and",
]
_EXPORTS = {Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.data_ptr, Tensor.__dlpack__}
# The dispatcher sees these as a rule, but not from inside a constructor such as `torch.Tensor([a, b])`.
_EXPORTS |= {Tensor.item, Tensor.__float__, Tensor.__int__, Tensor.__index__}
# Given a list of tensors, these copy the numbers out, which no gradient or recording can follow.
FROM_LISTS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}


class Untraceable(Exception):
    """The function does something that a fixed graph cannot repeat."""


class _View(NamedTuple):
    """Names a tensor by the memory that it reads, which survives `detach` and autograd's repacking."""

    storage: int
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, t: Tensor) -> _View:
        return cls(storage_id(t), int(t.storage_offset()), t.shape, t.stride(), t.dtype)


class _Call(NamedTuple):
    operator: Any
    args: tuple
    kwargs: dict[str, Any]
    inputs: list[_View]
    outputs: list[_View | None]
    many: bool
    dependent: bool


class _Recorder(DispatchMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        # Holding every tensor keeps its storage from being reused under the same name.
        self.tensors: dict[_View, Tensor] = {_View.of(t): t for t in inputs}
        self.dependent = {view.storage for view in self.tensors}
        self.read: set[int] = set()
        self.rewritten: set[int] = set()

    def depends(self, t: Tensor) -> bool:
        return storage_id(t) in self.dependent

    def _name(self, argument: Any, seen: list[_View]) -> Any:
        if isinstance(argument, Tensor):
            view = _View.of(argument)
            self.tensors.setdefault(view, argument)
            seen.append(view)
            return view
        if isinstance(argument, list | tuple):
            return tuple(self._name(part, seen) for part in argument)
        return argument

    def _as_positions(self, indices: Sequence[Tensor | None]) -> Iterator[Tensor | None]:
        """Turn boolean masks into positions, so that the graph's shapes are fixed."""
        for index in indices:
            if index is None or index.dtype != torch.bool:
                yield index
            elif self.depends(index):
                raise Untraceable("it indexes with a mask that depends on the parameters")
            else:
                yield from index.nonzero().T.contiguous()

    def _fills_mask(
        self, _: Tensor, indices: Any, values: Tensor, accumulate: bool = False, *rest: Any
    ) -> bool:
        """Whether this is `x[mask] = number`, which keeps its shape whatever the mask."""
        return len(indices) == 1 and indices[0].dtype == torch.bool and values.numel() == 1 and not accumulate

    def _selects_first(self, condition: Tensor, first: Tensor, second: Tensor) -> bool:
        """Whether a `where` changes nothing, as when it masks the invalid among data that are all valid."""
        whole = not second.dim() and second.dtype == first.dtype and condition.numel() <= first.numel()
        fits = whole and first.shape[first.dim() - condition.dim() :] == condition.shape
        return fits and self.depends(first) and not self.depends(condition) and bool(condition.all())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _COPYING or (func in _PUTTING and self._fills_mask(*args, **kwargs)):
            with self:
                if func in _COPYING:
                    return args[0].copy_(_COPYING[func](*args, **kwargs))
                (mask,) = args[1]
                mask = mask.reshape(*mask.shape, *[1] * (args[0].dim() - mask.dim()))
                filled = aten.where.self(mask, args[2].to(args[0]).reshape(()), args[0])
                return args[0].copy_(filled) if mutates(func) else filled
        if func is aten.mv.default and not self.depends(args[0]) and self.depends(args[1]):
            # Batched, this form keeps the chains first, which BLAS and the next operations take faster.
            with self:
                return aten.mm(args[1].unsqueeze(0), args[0].t()).squeeze(0)
        if func is aten.where.self and self._selects_first(*args):
            func, args = aten.clone.default, args[1:2]
        elif func in _INDEXING:
            args = (args[0], list(self._as_positions(args[1])), *args[2:])
        elif func is aten.lift_fresh.default:
            func = aten.clone.default
        inputs: list[_View] = []
        named = self._name(args, inputs), {key: self._name(value, inputs) for key, value in kwargs.items()}
        dependent = any(view.storage in self.dependent for view in inputs)
        reads_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
        if dependent and reads_values and func not in _INDEXING:
            raise Untraceable("it branches on, or reads out, a value that depends on the parameters")
        result = func(*args, **kwargs)
        many = isinstance(result, list | tuple)
        outputs = [
            self._name(t, []) if isinstance(t, Tensor) else None for t in (result if many else [result])
        ]
        written = {view.storage for view in outputs if view}
        if mutates(func):
            self.rewritten |= written if dependent else written & self.read
        if dependent:
            self.dependent |= written
            self.read.update(view.storage for view in inputs)
        # A view that changes nothing has its source's name already.
        if not (func.is_view and outputs == inputs):
            self.calls.append(_Call(func, *named, inputs, outputs, many, dependent))
        return result


class _ExportWatch(TorchFunctionMode):
    """Catches the ways to read a tensor that bypass the dispatcher."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in FROM_LISTS and args and isinstance(args[-1], list | tuple):
            exported = [part for part in tree_leaves(args[-1]) if isinstance(part, Tensor)]
        else:
            exported = args[:1] if func in _EXPORTS else []
        if any(map(self.recorder.depends, exported)):
            raise Untraceable("it takes a value that depends on the parameters out of PyTorch")
        return func(*args, **(kwargs or {}))


def _beside(constant: Tensor, like: Tensor) -> Tensor:
    """Scalars and indices may be on the host, but each use would copy them, or a CUDA graph freeze them."""
    if constant.device == like.device:
        return constant
    return constant.to(like) if constant.is_floating_point() else constant.to(like.device)


def _out_of_place(call: _Call) -> Any:
    """For a write that no other view sees. Pure recordings are simplified, and much quicker to translate."""
    written, (name, _, overload) = call.inputs[0], call.operator.__name__.partition("_.")
    dtype = torch.bool if name == "logical_and" else written.dtype
    alike = all(view.dtype in (dtype, torch.bool) for view in call.inputs)
    dense = written.stride == torch.empty(written.shape, device="meta").stride()
    return (
        getattr(getattr(aten, name), overload) if name in _REWRITABLE and alike and dense else call.operator
    )


def record(function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> Recording:
    """Call `function(*inputs)` once and keep the operations that depend on `inputs`."""
    inputs = [t.detach().clone() for t in inputs]
    recorder = _Recorder(inputs)
    with _ExportWatch(recorder), recorder:
        results = function(*inputs)

    slots = {_View.of(t): Slot(-1, index) for index, t in enumerate(inputs)}
    live = {view.storage for view in slots} | recorder.rewritten
    constants: list[Tensor] = []

    # A density may go to the host on purpose, and what it reads there stays there.
    host_operands = {
        view
        for call in (recorder.calls if inputs[0].device.type != "cpu" else ())
        if call.dependent and all(recorder.tensors[t].device.type == "cpu" for t in call.outputs if t)
        for view in call.inputs
    }

    def slot(argument: Any) -> Any:
        if not isinstance(argument, _View):
            return tuple(map(slot, argument)) if isinstance(argument, tuple) else argument
        if argument not in slots:
            if argument.storage in live:
                raise Untraceable("it writes into a tensor that outlives the call")
            slots[argument] = Slot(-1, len(inputs) + len(constants))
            constant = recorder.tensors[argument].detach()
            constants.append(constant if argument in host_operands else _beside(constant, inputs[0]))
        return slots[argument]

    steps: list[Step] = []
    adopted: set[int] = set()
    views: dict[int, set[Any]] = {view.storage: {None} for view in slots}  # The caller sees the inputs too.
    for call in recorder.calls:
        if any(view.storage in live for view in (*call.inputs, *call.outputs) if view):
            kwargs = tuple((key, slot(value)) for key, value in call.kwargs.items())
            kinds = tuple(view and Kind(view.shape, view.dtype) for view in call.outputs)
            alone = (
                mutates(call.operator)
                and call.inputs
                and views.get(call.inputs[0].storage) == {call.inputs[0]}
            )
            operator = _out_of_place(call) if alone else call.operator
            steps.append(Step(operator, slot(call.args), kwargs, call.many, kinds))
            for part, view in enumerate(call.outputs):
                if view:
                    slots[view] = Slot(len(steps) - 1, part)
                    live.add(view.storage)
                    views.setdefault(view.storage, set()).add(view)
            scratch = call.outputs[0] if call.outputs else None
            if scratch and not call.dependent and scratch.storage in recorder.rewritten - adopted:
                # A blank that is filled in later must be made from an input, or vmap would not batch it.
                layout = Slot(-1, 0), tuple(scratch.shape), scratch.stride
                steps.append(
                    Step(aten.new_empty_strided.default, layout, (("dtype", scratch.dtype),), False, kinds)
                )
                steps.append(
                    Step(aten.copy_.default, (Slot(len(steps) - 1, 0), slots[scratch]), (), False, kinds)
                )
                slots[scratch] = Slot(len(steps) - 1, 0)
            adopted.update(view.storage for view in call.outputs if view)
    outputs = tuple(slot(_View.of(t)) for t in results)
    if is_pure(steps):
        if any(step.operator is aten.select_backward.default for step in steps):
            steps, outputs = with_rows_stacked(steps, outputs)
        steps, outputs = without_dead_steps(steps, outputs)
    writing = (step for step in steps if not (step.operator.is_view or mutates(step.operator)))
    elements = sum(math.prod(kind.shape) for step in writing for kind in step.kinds if kind)
    program = [(str(operator), args, kwargs) for operator, args, kwargs, *_ in steps]
    # The text tells apart numbers that compare equal, such as 1 and 1.0, or 0.0 and -0.0.
    key = hashlib.sha256(repr((program, outputs, signature([*inputs, *constants]))).encode()).hexdigest()
    return Recording(tuple(steps), outputs, tuple(inputs), tuple(constants), elements, key)


def signature(tensors: Sequence[Any]) -> Hashable:
    """All that a graph assumes of its inputs; anything but a tensor stands for itself."""
    return tuple((t.shape, t.stride(), t.dtype, t.device) if isinstance(t, Tensor) else t for t in tensors)


def sources(function: Callable[..., Any], inputs: Sequence[Tensor]) -> tuple[str, list[Tensor]]:
    """A text of every operation in `function(*inputs)`, and the tensors from outside that they read.

    Unlike a recording's constants, those are not the outcome of any arithmetic, which may round otherwise
    on another machine.
    """
    recorder = _Recorder(inputs)
    with _ExportWatch(recorder), recorder:
        function(*inputs)
    numbers = {_View.of(t): number for number, t in enumerate(inputs)}
    outside: list[Tensor] = []

    def numbered(argument: Any) -> Any:
        if not isinstance(argument, _View):
            return tuple(map(numbered, argument)) if isinstance(argument, tuple) else argument
        if argument not in numbers:
            numbers[argument] = len(numbers)
            outside.append(recorder.tensors[argument])
        return Slot(numbers[argument], 0)

    lines = []
    for call in recorder.calls:
        options = [(key, numbered(value)) for key, value in call.kwargs.items() if key != "device"]
        lines.append(f"{call.operator} {numbered(call.args)} {options}")
        for view in filter(None, call.outputs):
            numbers.setdefault(view, len(numbers))
    return "\n".join(lines), outside
