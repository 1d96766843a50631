"""Writes a recording out as Python that runs its small operations in NumPy.

On a few hundred numbers, a call to NumPy costs a third of one to torch, and unlike a compiled graph a
transcript is ready in milliseconds. Repeated operations run once, and those on fixed inputs ahead of time.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchmc.execution.numpy_rules import NAMES, RULES
from torchmc.model.tracing import Recording, Slot, Untraceable, record
from torchmc.torch_private import UNSAFE_VIEW, mutates

aten = torch.ops.aten
# From these sizes, torch's threads pay, and NumPy's own would ignore `torch.set_num_threads`.
_LARGE, _LARGE_PRODUCT = 2**15, 2**18
_PRODUCTS = {aten.mm.default, aten.bmm.default}
_FLOATS = {torch.float32, torch.float64}
_SHAPED_LIKE = {
    getattr(aten, name).default
    for name in ["ones_like", "zeros_like", "full_like", "new_ones", "new_zeros", "new_full"]
}
# Strides are not those of the recording.
_ANY_STRIDES = {aten.view.default: aten.reshape.default, UNSAFE_VIEW: aten.reshape.default}
_ARITHMETIC = {
    "add",
    "sub",
    "rsub",
    "mul",
    "div",
    "addcmul",
    "sum",
    "pow",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
}
_VARIABLE = re.compile(r"\b[at]\d+\b")


def is_small(tensor: Tensor) -> bool:
    return tensor.numel() < _LARGE and tensor.dtype in {*_FLOATS, torch.bool, torch.long}


def _suits_numpy(operator: Any, inputs: list[Tensor], outputs: list[Tensor]) -> bool:
    """Small tensors only, and no promotion between types or scalar result, where the libraries differ."""
    tensors = inputs + outputs
    if not all(map(is_small, tensors)) or not all(t.dim() for t in outputs):
        return False
    if operator in _PRODUCTS and inputs[0].shape[-2] * inputs[1].shape[-2:].numel() > _LARGE_PRODUCT:
        return False
    if operator is aten.cat.default and len({t.dim() for t in inputs}) > 1:
        return False
    # Arithmetic on booleans is logic in NumPy, and their comparison with a number is in another precision.
    booleans = sum(t.dtype == torch.bool for t in inputs)
    if operator.overloadpacket.__name__ in _ARITHMETIC and booleans >= min(2, len(inputs)):
        return False
    numbers = {t.dtype for t in (inputs[:1] if operator is aten.index_select.default else inputs)} - {
        torch.bool
    }
    return len(numbers) <= 1 and numbers <= _FLOATS and {t.dtype for t in outputs} <= numbers | {torch.bool}


class _Writer:
    """Value `n` is called `tn` as a tensor and `an` as an array, and is converted when first needed."""

    def __init__(self) -> None:
        self.examples: list[Tensor] = []
        self.fixed: list[bool] = []
        self.defined: set[str] = set()
        self.arrays: set[int] = set()  # The values that NumPy allocates.
        self.lines: dict[bool, list[str]] = {True: [], False: []}  # By whether they are fixed.
        self.names: dict[str, Any] = NAMES | {"from_numpy": torch.from_numpy}

    def define(self, example: Tensor, kind: str, fixed: bool) -> int:
        self.defined.add(f"{kind}{len(self.examples)}")
        if kind == "a":
            self.arrays.add(len(self.examples))
        self.examples.append(example)
        self.fixed.append(fixed)
        return len(self.examples) - 1

    def name(self, value: int, kind: str) -> str:
        if (name := f"{kind}{value}") not in self.defined:
            self.defined.add(name)
            source = f"t{value}.numpy()" if kind == "a" else f"from_numpy(a{value})"
            self.lines[self.fixed[value]].append(f"{name} = {source}")
        return name

    def literal(self, thing: Any) -> str:
        self.names[name := f"k{len(self.names)}"] = thing
        return name

    def call(self, operator: Any, args: tuple, kwargs: dict[str, Any]) -> list[int | None]:
        """Write one step, whose slots hold values as their `source`, and return its results' values."""
        values: list[int] = []

        def example(value: int) -> Tensor:
            values.append(value)
            return self.examples[value]

        result = operator(*_filled(args, example), **_filled(kwargs, example))
        many = isinstance(result, list | tuple)
        results = list(result) if many else [result]
        if operator in _SHAPED_LIKE and is_small(result):
            value = self.define(result, "t", True)
            self.names[f"t{value}"] = result
            return [value]
        fixed, source, kind = all(self.fixed[value] for value in values), None, "a"
        inputs = [self.examples[value] for value in values]
        if not fixed and str(operator) in RULES and _suits_numpy(operator, inputs, results):
            arrays = (_filled(given, lambda value: self.name(value, "a")) for given in (args, kwargs))
            source = RULES[str(operator)](tuple(results[0].shape), *next(arrays), **next(arrays))
        if source is None:
            source, kind = self._in_torch(operator, args, kwargs), "t"
        made = [None if t is None else self.define(t, kind, fixed) for t in results]
        targets = ", ".join("_" if value is None else f"{kind}{value}" for value in made)
        self.lines[fixed].append(f"{targets}{',' * many} = {source}")
        return made

    def _in_torch(self, operator: Any, args: tuple, kwargs: dict[str, Any]) -> str:
        def text(argument: Any) -> str:
            if isinstance(argument, Slot):
                # BLAS rounds by alignment, which only torch's own memory keeps the same from run to run.
                copied = argument.source in self.arrays and torch.Tag.pointwise not in operator.tags
                return self.name(argument.source, "t") + ".clone()" * copied
            return (
                f"[{', '.join(map(text, argument))}]"
                if isinstance(argument, tuple)
                else self.literal(argument)
            )

        arguments = [*map(text, args), *(f"{key}={text(value)}" for key, value in kwargs.items())]
        return f"{self.literal(_ANY_STRIDES.get(operator, operator))}({', '.join(arguments)})"

    def function(self, fixed: list[str], varying: list[str], results: list[str]) -> Callable[..., Any]:
        """Going backwards, drop the lines that nothing needs, and free each value after its last use."""
        needed, body = set(results), {True: [], False: [f"return {', '.join(results)},"]}
        for ahead in (False, True):
            for line in reversed(self.lines[ahead]):
                targets, sources = (set(_VARIABLE.findall(side)) for side in line.split(" = ", 1))
                if targets & needed:
                    done = sorted(name for name in sources - needed if not self.fixed[int(name[1:])])
                    body[ahead].append(line + f"; del {', '.join(done)}" * bool(done and not ahead))
                    needed |= sources
        inner = "\n  ".join([f"def run({', '.join(varying)}):", *reversed(body[False])])
        exec(
            "\n ".join([f"def bind({', '.join(fixed)}):", *reversed(body[True]), inner, "return run"]),
            self.names,
        )
        return self.names.pop("bind")


def _filled(argument: Any, fill: Callable[[int], Any]) -> Any:
    if isinstance(argument, Slot):
        return fill(argument.source)
    if isinstance(argument, dict):
        return {key: _filled(value, fill) for key, value in argument.items()}
    return [_filled(part, fill) for part in argument] if isinstance(argument, tuple) else argument


def _pure_recording(function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> Recording:
    recording = record(function, inputs)
    if not any(mutates(operator) for operator, *_ in recording.steps):
        return recording
    pure = torch.func.functionalize(recording.graph())
    return record(lambda *tensors: pure(*tensors, *recording.constants), inputs)


def transcribe(
    function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], varying: int
) -> Callable[..., Any]:
    """`transcribe(...)(*fixed)(*rest)` repeats `function(*rest, *fixed)`, with `varying` inputs in the rest.

    Those and the results are arrays where `is_small`, and tensors otherwise.
    """
    recording, writer = _pure_recording(function, inputs), _Writer()

    def kind(value: int) -> str:
        return "a" if not writer.fixed[value] and is_small(writer.examples[value]) else "t"

    given = [*inputs, *recording.constants]
    for index, tensor in enumerate(given):
        writer.define(tensor, "a" if index < varying and is_small(tensor) else "t", index >= varying)
    values: dict[int, Any] = {-1: range(len(given))}

    def renamed(argument: Any) -> Any:
        if isinstance(argument, Slot):
            return Slot(values[argument.source][argument.part], 0)
        return tuple(map(renamed, argument)) if isinstance(argument, tuple) else argument

    written: dict[str, list[int | None]] = {}
    for index, (operator, args, kwargs, _) in enumerate(recording.steps):
        if mutates(operator) or "as_strided" in str(operator):
            raise Untraceable(f"{operator} depends on the layout of memory")
        args, kwargs = renamed(args), renamed(kwargs)
        if (key := f"{operator} {args} {kwargs}") not in written:
            written[key] = writer.call(operator, args, dict(kwargs))
        values[index] = written[key]
    names = [f"{kind(value)}{value}" for value in range(len(given))]
    results = [
        writer.name(value, "a" if is_small(writer.examples[value]) else "t")
        for value, _ in renamed(recording.results)
    ]
    bind = writer.function(names[varying:], names[:varying], results)
    constants = recording.constants
    return lambda *fixed: bind(*fixed, *constants)
