"""Writes a recording out as Python that runs its small operations in NumPy.

On a few hundred numbers, a call to NumPy costs a third of one to torch, and unlike a compiled graph a
transcript is ready in milliseconds. Repeated operations run once, and those on fixed inputs ahead of time.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from torchmc.execution.operators import Untranslatable, apply
from torchmc.execution.purity import purified
from torchmc.execution.symbols import Symbol, Symbolic
from torchmc.model.recording import Kind, Slot
from torchmc.model.tracing import record
from torchmc.torch_private import UNSAFE_VIEW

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
_VARIABLE = re.compile(r"\b[at]\d+\b")


def is_small(tensor: Tensor) -> bool:
    return tensor.numel() < _LARGE and tensor.dtype in {*_FLOATS, torch.bool, torch.long}


def _suits_numpy(operator: Any, inputs: list[Tensor], outputs: list[Tensor]) -> bool:
    if (
        operator in _PRODUCTS
        and inputs[0].shape[-2:-1].numel() * inputs[1].shape[-2:].numel() > _LARGE_PRODUCT
    ):
        return False
    return all(t is not None and is_small(t) for t in inputs + outputs)


class _Writer:
    """Value `n` is called `tn` as a tensor and `an` as an array, and is converted when first needed."""

    def __init__(self) -> None:
        self.examples: list[Tensor] = []
        self.fixed: list[bool] = []
        self.defined: set[str] = set()
        self.arrays: set[int] = set()  # The values that NumPy allocates.
        self.lines: dict[bool, list[str]] = {True: [], False: []}  # By whether they are fixed.
        self.names: dict[str, Any] = {"from_numpy": torch.from_numpy}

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
        fixed, inputs = all(self.fixed[value] for value in values), [self.examples[value] for value in values]
        if not fixed and _suits_numpy(operator, inputs, results):
            with suppress(Untranslatable):
                return self._in_numpy(operator, args, kwargs, results)
        source = self._in_torch(operator, args, kwargs)
        made = [None if t is None else self.define(t, "t", fixed) for t in results]
        targets = ", ".join("_" if value is None else f"t{value}" for value in made)
        self.lines[fixed].append(f"{targets}{',' * many} = {source}")
        return made

    def _in_numpy(
        self, operator: Any, args: tuple, kwargs: dict[str, Any], results: list[Tensor]
    ) -> list[Any]:
        def assign(expression: str) -> str:
            value = self.define(results[0], "a", False)
            self.lines[False].append(f"a{value} = {expression}")
            return f"a{value}"

        def symbol(value: int) -> Symbol:
            return Symbol(library, self.name(value, "a"), self.examples[value].numpy())

        library, kinds = Symbolic(assign, self.literal), [Kind(t.shape, t.dtype) for t in results]
        found = apply(library, operator, kinds, _filled(args, symbol), _filled(kwargs, symbol))
        if [t.shape for t in found] != [t.shape for t in results]:
            raise Untranslatable(f"the rule for {operator} gives another shape")
        values = [int(t.name[1:]) for t in found]
        for value, result in zip(values, results, strict=True):
            self.examples[value] = result
        return values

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


def transcribe(
    function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], varying: int
) -> Callable[..., Any]:
    """`transcribe(...)(*fixed)(*rest)` repeats `function(*rest, *fixed)`, with `varying` inputs in the rest.

    Those and the results are arrays where `is_small`, and tensors otherwise.
    """
    recording, writer = purified(record(function, inputs)), _Writer()

    def kind(value: int) -> str:
        return "a" if not writer.fixed[value] and is_small(writer.examples[value]) else "t"

    given = [*recording.inputs, *recording.constants]
    for index, tensor in enumerate(given):
        writer.define(tensor, "a" if index < varying and is_small(tensor) else "t", index >= varying)
    values: dict[int, Any] = {-1: range(len(given))}

    def renamed(argument: Any) -> Any:
        if isinstance(argument, Slot):
            return Slot(values[argument.source][argument.part], 0)
        return tuple(map(renamed, argument)) if isinstance(argument, tuple) else argument

    written: dict[str, list[int | None]] = {}
    for index, (operator, args, kwargs, *_) in enumerate(recording.steps):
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
    constants = given[len(inputs) :]
    return lambda *fixed: bind(*fixed, *constants)
