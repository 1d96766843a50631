"""A straight-line program of tensor operations, and the simplifications that every route gains by."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmc.torch_private import mutates

aten = torch.ops.aten
# As tensor methods, which take the same arguments, these cost half as much to call.
_METHODS = {
    getattr(aten, name)
    for names in (
        "add sub mul div neg pow sqrt exp log log1p addcmul sum mm",
        "view expand select squeeze unsqueeze permute t index_select",
    )
    for name in names.split()
}
_FEWEST_ROWS = 8


class Slot(NamedTuple):
    """A value in a recording: the `part`-th result of step `source`, or an input if that is negative."""

    source: int
    part: int


class Kind(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class Step(NamedTuple):
    """`kwargs` are pairs. `kinds` has None for a result that is no tensor, and `many` means a list."""

    operator: Any
    args: tuple
    kwargs: tuple
    many: bool
    kinds: tuple[Any, ...]


def slots_in(argument: Any) -> Iterator[Slot]:
    for part in argument:
        if type(part) is Slot:
            yield part
        elif type(part) is tuple:
            yield from slots_in(part)


def filled(argument: tuple, fill: Callable[[Any], Any]) -> tuple:
    """Nested tuples of arguments, with `fill` applied to each that is no plain tuple."""
    return tuple(filled(part, fill) if type(part) is tuple else fill(part) for part in argument)


class Recording(NamedTuple):
    """`graph()(*inputs, *constants)` repeats the call that was recorded on `inputs`.

    `elements` counts the numbers that it writes.
    """

    steps: tuple[Step, ...]
    results: tuple[Slot, ...]
    inputs: tuple[Tensor, ...]
    constants: tuple[Tensor, ...]
    elements: int
    key: str

    @property
    def pure(self) -> bool:
        return is_pure(self.steps)

    def kind(self, slot: Slot) -> Kind:
        if slot.source >= 0:
            return self.steps[slot.source].kinds[slot.part]
        given = (
            self.inputs[slot.part]
            if slot.part < len(self.inputs)
            else self.constants[slot.part - len(self.inputs)]
        )
        return Kind(given.shape, given.dtype)

    def graph(self) -> Callable[..., tuple[Tensor, ...]]:
        names: dict[str, Any] = {}
        freed, lines = set(self.results), []

        def text(argument: Any) -> str:
            if type(argument) is Slot:
                return f"v{argument.source + 1}_{argument.part}"
            if type(argument) is tuple:
                return f"[{', '.join(map(text, argument))}]"
            names[name := f"k{len(names)}"] = argument
            return name

        for index, (operator, args, kwargs, many, kinds) in reversed(list(enumerate(self.steps))):
            arguments = [*map(text, args), *(f"{key}={text(value)}" for key, value in kwargs)]
            method = operator.overloadpacket in _METHODS and type(args[0]) is Slot
            function = f"{arguments.pop(0)}.{operator.overloadpacket.__name__}" if method else text(operator)
            targets = ", ".join(text(Slot(index, part)) for part in range(len(kinds))) + "," * many
            last_uses = sorted(set(slots_in((args, kwargs))) - freed)
            freed.update(last_uses)
            frees = f"; del {', '.join(map(text, last_uses))}" if last_uses else ""
            lines.append(f"{targets} = {function}({', '.join(arguments)}){frees}")
        given = (text(Slot(-1, number)) for number in range(len(self.inputs) + len(self.constants)))
        results = "".join(f"{text(slot)}, " for slot in self.results)
        exec("\n ".join([f"def graph({', '.join(given)}):", *reversed(lines), f"return ({results})"]), names)
        return names.pop("graph")


def is_pure(steps: tuple[Step, ...] | list[Step]) -> bool:
    return not any(map(mutates, {step.operator for step in steps}))


class _Builder:
    """Copies steps into a new program, renaming their operands."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.renamed: dict[int, int] = {-1: -1}

    def slot(self, operand: Any) -> Any:
        return Slot(self.renamed[operand.source], operand.part) if type(operand) is Slot else operand

    def copy(self, index: int, step: Step) -> None:
        self.renamed[index] = len(self.steps)
        self.steps.append(
            step._replace(args=filled(step.args, self.slot), kwargs=filled(step.kwargs, self.slot))
        )

    def new(self, operator: Any, kind: Kind, *args: Any) -> Slot:
        self.steps.append(Step(operator, args, (), False, (kind,)))
        return Slot(len(self.steps) - 1, 0)

    def total(self, terms: list[Slot], kind: Kind) -> Slot:
        """The sum of terms of one `kind`, in a number of steps that does not grow with theirs."""
        if len(terms) < _FEWEST_ROWS:
            return functools.reduce(functools.partial(self.new, aten.add.Tensor, kind), terms)
        stack = self.new(
            aten.stack.default, Kind(torch.Size([len(terms), *kind.shape]), kind.dtype), tuple(terms), 0
        )
        return self.new(aten.sum.dim_IntList, kind, stack, (0,))


def without_dead_steps(steps: list[Step], results: tuple[Slot, ...]) -> tuple[list[Step], tuple[Slot, ...]]:
    needed, builder = {slot.source for slot in results}, _Builder()
    for index in reversed(range(len(steps))):
        if index in needed:
            needed.update(slot.source for slot in slots_in(steps[index][1:3]))
    for index in sorted(needed - {-1}):
        builder.copy(index, steps[index])
    return builder.steps, filled(results, builder.slot)


def with_rows_stacked(steps: list[Step], results: tuple[Slot, ...]) -> tuple[list[Step], tuple[Slot, ...]]:
    """Autograd sums a whole tensor for each `x[t]` in a loop, which is quadratic. A stack of rows is not."""
    uses = Counter(slot.source for slot in slots_in((results, *(step[1:3] for step in steps))))
    sums: dict[int, tuple[list[int], list[Slot]]] = {}  # Each running sum's selects, and its other terms.
    for index, (operator, args, kwargs, _, kinds) in enumerate(steps):
        if operator is aten.select_backward.default:
            sums[index] = [index], []
        elif operator is aten.add.Tensor and not kwargs and all(type(operand) is Slot for operand in args):
            open_ = [
                t for t in args if t.source in sums and uses[t.source] == 1 and steps[t.source].kinds == kinds
            ]
            if open_:
                rows, others = sums[index] = sums.pop(open_[0].source)
                for more in (sums.pop(slot.source) for slot in open_[1:]):
                    rows += more[0]
                    others += more[1]
                others += [slot for slot in args if slot not in open_]
    builder = _Builder()
    for index, step in enumerate(steps):
        rows, others = sums.get(index, ([], []))
        axes = {steps[row].args[2] % len(step.kinds[0].shape) for row in rows}
        if len(axes) != 1 or len(rows) < max(_FEWEST_ROWS, step.kinds[0].shape[min(axes)] / 2):
            builder.copy(index, step)
            continue
        (axis,), (whole,), terms = axes, step.kinds, defaultdict(list)
        row_kind = Kind(torch.Size([*whole.shape[:axis], *whole.shape[axis + 1 :]]), whole.dtype)
        for row in rows:
            terms[steps[row].args[3] % whole.shape[axis]].append(builder.slot(steps[row].args[0]))
        zero = builder.new(aten.zeros_like.default, row_kind, next(iter(terms.values()))[0])
        stacked = tuple(
            builder.total(terms.get(place, [zero]), row_kind) for place in range(whole.shape[axis])
        )
        total = builder.new(aten.stack.default, whole, stacked, axis)
        for other in others:
            total = builder.new(aten.add.Tensor, whole, total, builder.slot(other))
        builder.renamed[index] = total.source
    return builder.steps, filled(results, builder.slot)
