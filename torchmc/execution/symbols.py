"""An array library that writes down the NumPy calls made of it, so that a rule yields source code."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from torchmc.execution.operators import Untranslatable


def _expanded(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    result = np.empty(shape, array.dtype)
    result[...] = array
    return result


# NumPy's usual names for these go through Python, which takes several times as long as the work.
_FUNCTIONS: dict[str, Any] = {
    "sum": np.add.reduce,
    "max": np.maximum.reduce,
    "min": np.minimum.reduce,
    "all": np.logical_and.reduce,
    "any": np.logical_or.reduce,
    "broadcast_to": _expanded,
    "where": np.where,
    "concatenate": np.concatenate,
}
_METHODS = {"reshape", "astype", "swapaxes", "transpose", "take", "cumsum", "cumprod"}
_SIGNS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "truediv": "/",
    "matmul": "@",
    "and": "&",
    "or": "|",
    "xor": "^",
}
_SIGNS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


class Symbol:
    """The variable `name`, which holds arrays like `example`."""

    __array_ufunc__ = None

    def __init__(self, library: Symbolic, name: str, example: np.ndarray) -> None:
        self.library, self.name, self.example = library, name, example
        self.shape, self.ndim, self.size, self.dtype = (
            example.shape,
            example.ndim,
            example.size,
            example.dtype,
        )

    def __getattr__(self, method: str) -> Any:
        if method == "T":
            return self.transpose()
        if method not in _METHODS:
            raise Untranslatable(f"NumPy's {method} is missing or slow")
        return lambda *args: self.library.write(
            f"{{}}.{method}({'{}, ' * len(args)})", getattr(np.ndarray, method), self, *args
        )

    def __getitem__(self, index: tuple[Any, ...]) -> Symbol:
        return self.library.write("{}[{}]", operator.getitem, self, index)

    def __neg__(self) -> Symbol:
        return self.library.write("-{}", operator.neg, self)

    def __invert__(self) -> Symbol:
        return self.library.write("~{}", operator.invert, self)


def _binary(name: str, reflected: bool) -> Callable[[Symbol, Any], Symbol]:
    def method(self: Symbol, other: Any) -> Symbol:
        operands = (other, self) if reflected else (self, other)
        return self.library.write(f"{{}} {_SIGNS[name]} {{}}", getattr(operator, f"__{name}__"), *operands)

    return method


for _name in _SIGNS:
    setattr(Symbol, f"__{_name}__", _binary(_name, reflected=False))
    setattr(Symbol, f"__r{_name}__", _binary(_name, reflected=True))


def _example(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return type(argument)(map(_example, argument))
    return argument.example if isinstance(argument, Symbol) else argument


class Symbolic:
    """`assign(expression)` must write a line and name its result, and `literal(thing)` name any object."""

    def __init__(self, assign: Callable[[str], str], literal: Callable[[Any], str]) -> None:
        self._assign, self._literal = assign, literal

    def __getattr__(self, name: str) -> Callable[..., Symbol]:
        function: Any = _FUNCTIONS.get(name) or getattr(np, name, None)
        if name not in _FUNCTIONS and not isinstance(function, np.ufunc):
            raise Untranslatable(f"NumPy's {name} is missing or slow")

        def call(*args: Any, **options: Any) -> Symbol:
            listed = ", ".join(["{}"] * len(args) + [f"{key}={value!r}" for key, value in options.items()])
            return self.write(
                f"{self._literal(function)}({listed})", lambda *a: function(*a, **options), *args
            )

        return call

    def write(self, template: str, function: Callable[..., Any], *args: Any) -> Symbol:
        with np.errstate(all="ignore"):
            example = function(*_example(args))
        if not isinstance(example, np.ndarray):
            raise Untranslatable("NumPy gives a scalar where torch gives a tensor")
        return Symbol(self, self._assign(template.format(*map(self._text, args))), example)

    def _text(self, argument: Any) -> str:
        if isinstance(argument, Symbol):
            return argument.name
        if isinstance(argument, list | tuple) and any(isinstance(part, Symbol) for part in argument):
            return f"({''.join(f'{self._text(part)}, ' for part in argument)})"
        return self._literal(argument)
