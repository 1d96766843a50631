"""NumPy's spelling of the operations that ticks are mostly made of. Any other stays with torch.

A rule takes the result's shape and the operator's arguments, with names in place of tensors, and returns
an expression, or None if it does not cover those arguments. It must treat NaN and infinity as torch does.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

Rule = Callable[..., str | None]
Shape = tuple[int, ...]


def _expanded(array: np.ndarray, shape: Shape) -> np.ndarray:
    """`np.broadcast_to` takes several times as long, and its result is read-only."""
    result = np.empty(shape, array.dtype)
    result[...] = array
    return result


NAMES: dict[str, Any] = {"np": np, "expanded": _expanded, "inf": np.inf, "nan": np.nan}


def _spelled(template: str) -> Rule:
    def rule(shape: Shape, *args: Any, **options: Any) -> str | None:
        ignored = "{shape}" not in template and f"{{{len(args) - 1}}}" not in template
        return None if options or ignored else template.format(*args, shape=shape)

    return rule


def _along(axis: int, index: str) -> str:
    return f"[{':, ' * axis}{index}]" if axis >= 0 else f"[..., {index}{', :' * (-1 - axis)}]"


def _slice(_: Shape, x: str, axis: int = 0, start: Any = None, end: Any = None, step: int = 1) -> str:
    return x + _along(axis, f"{start}:{end}:{step}")


def _split(_: Shape, x: str, sizes: list[int], axis: int = 0) -> str:
    ends = np.cumsum(sizes).tolist()
    return "".join(
        f"{x}{_along(axis, f'{end - size}:{end}')}, " for size, end in zip(sizes, ends, strict=True)
    )


def _sum(_: Shape, x: str, axes: list[int], keep: bool = False, dtype: Any = None) -> str | None:
    return f"np.add.reduce({x}, {tuple(axes)}, None, None, {keep})" if axes else None


def _stack(_: Shape, parts: list[str], axis: int = 0) -> str:
    return f"np.concatenate([{', '.join(part + _along(axis, 'None') for part in parts)}], {axis})"


def _power(_: Shape, x: str, exponent: float) -> str | None:
    return {1: x, 2: f"{x} * {x}", 3: f"{x} * {x} * {x}"}.get(exponent)  # type: ignore[call-overload]


_RESHAPES = "view.default _unsafe_view.default unsqueeze.default squeeze.default squeeze.dim squeeze.dims"
_FUNCTIONS = "exp exp2 expm1 log log1p sqrt sin cos tanh abs"
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "remainder": "%"}
_OPERATORS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_TEMPLATES = {
    **dict.fromkeys(_RESHAPES.split(), "{0}.reshape({shape})"),
    **{f"{name}.default": f"np.{name}({{0}})" for name in _FUNCTIONS.split()},
    **{
        f"{name}.{kind}": f"{{0}} {sign} {{1}}"
        for name, sign in _OPERATORS.items()
        for kind in ("Tensor", "Scalar")
    },
    **dict.fromkeys(["maximum.default", "clamp_min.default"], "np.maximum({0}, {1})"),
    **dict.fromkeys(["minimum.default", "clamp_max.default"], "np.minimum({0}, {1})"),
    **dict.fromkeys(["bitwise_and.Tensor", "logical_and.default"], "np.logical_and({0}, {1})"),
    **dict.fromkeys(["bitwise_or.Tensor", "logical_or.default"], "np.logical_or({0}, {1})"),
    **dict.fromkeys(["mm.default", "bmm.default"], "{0} @ {1}"),
    "bitwise_not.default": "~{0}",
    "neg.default": "-{0}",
    "reciprocal.default": "1 / {0}",
    "rsqrt.default": "1 / np.sqrt({0})",
    "round.default": "np.rint({0})",
    "asinh.default": "np.arcsinh({0})",
    "where.self": "np.where({0}, {1}, {2})",
    "masked_fill.Scalar": "np.where({1}, {0}.dtype.type({2}), {0})",
    "tanh_backward.default": "{0} * (1 - {1} * {1})",
    "sigmoid_backward.default": "{0} * (1 - {1}) * {1}",
    "index_select.default": "{0}.take({2}, {1}).reshape({shape})",
    "expand.default": "expanded({0}, {shape})",
    "t.default": "{0}.T",
    "transpose.int": "{0}.swapaxes({1}, {2})",
    "permute.default": "{0}.transpose({1})",
}
RULES: dict[str, Rule] = {f"aten.{name}": _spelled(template) for name, template in _TEMPLATES.items()} | {
    "aten.rsub.Scalar": lambda _, x, other, alpha=1: f"{other} - {x}" if alpha == 1 else None,
    "aten.addcmul.default": lambda _, x, a, b, value=1: f"{x} + {a}{f' * {value}' * (value != 1)} * {b}",
    "aten.clone.default": lambda _, x, memory_format=None: f"np.ascontiguousarray({x})",
    "aten.pow.Tensor_Scalar": _power,
    "aten.sum.dim_IntList": _sum,
    "aten.select.int": lambda _, x, axis, index: x + _along(axis, index),
    "aten.slice.Tensor": _slice,
    "aten.split_with_sizes.default": _split,
    "aten.unbind.int": lambda _, x, axis=0: f"{x}" if axis == 0 else None,
    "aten.cat.default": lambda _, parts, axis=0: f"np.concatenate([{', '.join(parts)}], {axis})",
    "aten.stack.default": _stack,
}
