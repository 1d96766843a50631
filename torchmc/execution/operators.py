"""torch's operators in terms of an array library: the one table behind both NumPy ticks and XLA ticks.

A rule takes the library `xp`, the `Kind` of its first result and the operator's own arguments. It must
treat NaN and infinity as torch does. It may use whatever JAX has: an operator whose rule NumPy cannot follow
stays with torch.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from torchmc.model.recording import Kind

Array = Any
Rule = Callable[..., Any]


class Untranslatable(Exception):
    """An operator, or a use of one, that has no rule."""


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return np.dtype(str(dtype).removeprefix("torch."))


def cast(x: Any, dtype: Any) -> Any:
    """Python numbers stay as they are, since they take on the dtype of what they meet."""
    return x.astype(dtype) if hasattr(x, "dtype") and x.dtype != dtype else x


def _along(x: Array, axis: int, index: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * (axis % x.ndim), index)


def _axes(x: Array, dim: Any) -> tuple[int, ...]:
    axes = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return tuple(axes) if x.ndim else ()


def _is(value: Any, number: float) -> bool:
    return isinstance(value, int | float) and value == number


def _times(x: Array, factor: Any) -> Array:
    return x if _is(factor, 1) else x * factor


def _zeros(xp: Any, out: Kind) -> Array:
    return xp.zeros(out.shape, numpy_dtype(out.dtype))


def _sigmoid(xp: Any, x: Array) -> Array:
    return 1 / (1 + xp.exp(-x))


def _softplus(xp: Any, x: Array) -> Array:
    return xp.maximum(x, 0) + xp.log1p(xp.exp(-xp.abs(x)))


def _gelu(xp: Any, x: Array, approximate: str = "none") -> Array:
    if approximate == "tanh":
        return x * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2
    return x * (1 + xp.special.erf(x / math.sqrt(2))) / 2


def _power(xp: Any, x: Array, exponent: Any) -> Array:
    if isinstance(exponent, int | float) and exponent in (1, 2, 3):
        return math.prod([x] * (int(exponent) - 1), start=x)
    if _is(exponent, -1) or _is(exponent, -2):
        return 1 / _power(xp, x, -exponent)
    return xp.sqrt(x) if _is(exponent, 0.5) else xp.power(x, exponent)


def _clamp(xp: Any, x: Array, min: Any = None, max: Any = None) -> Array:
    x = x if min is None else xp.maximum(x, min)
    return x if max is None else xp.minimum(x, max)


def _divide(xp: Any, x: Array, y: Array, rounding_mode: str | None = None) -> Array:
    if rounding_mode == "trunc":
        raise Untranslatable("div with rounding_mode='trunc'")
    return xp.floor_divide(x, y) if rounding_mode else x / y


def _nan_to_num(xp: Any, x: Array, nan: Any = None, high: Any = None, low: Any = None) -> Array:
    largest = float(np.finfo(x.dtype).max)
    nan, high, low = nan or 0, largest if high is None else high, -largest if low is None else low
    if nan == high == low:
        return xp.where(xp.isfinite(x), x, nan)
    return xp.where(xp.isnan(x), nan, xp.where(x == math.inf, high, xp.where(x == -math.inf, low, x)))


def _times_log(xp: Any, x: Array, logarithm: Array, y: Array) -> Array:
    return xp.where((x == 0) & (y == y), 0, x * logarithm)


def _cross_entropy(
    xp: Any, x: Array, y: Array, weight: Any = None, positive: Any = None, reduction: int = 1
) -> Array:
    if weight is not None or positive is not None:
        raise Untranslatable("a weighted cross entropy")
    losses = _softplus(xp, x) - x * y
    return (
        xp.sum(losses, _axes(losses, None)) / (losses.size if reduction == 1 else 1) if reduction else losses
    )


# Their operands are first brought to the result's dtype, as torch brings them. They do not take a `Kind`.
ARITHMETIC: dict[str, Rule] = {
    **{
        name: lambda xp, *operands, name=name: getattr(xp, name)(*operands)
        for names in (
            "exp exp2 expm1 log log2 log10 log1p sqrt sin cos tan sinh cosh tanh",
            "asin acos atan asinh acosh atanh abs floor ceil trunc",
            "maximum minimum fmax fmin logaddexp hypot atan2 remainder fmod floor_divide",
        )
        for name in names.split()
    },
    **{
        name: lambda xp, x, other=other: getattr(xp.special, other)(x)
        for name, other in {"lgamma": "gammaln", "digamma": "digamma", "erf": "erf", "erfc": "erfc"}.items()
    },
    "add": lambda xp, x, y, alpha=1: x + _times(y, alpha),
    "sub": lambda xp, x, y, alpha=1: x - _times(y, alpha),
    "rsub": lambda xp, x, y, alpha=1: y - _times(x, alpha),
    "mul": lambda xp, x, y: x * y,
    "div": _divide,
    "neg": lambda xp, x: -x,
    "pow": _power,
    "round": lambda xp, x: xp.rint(x),
    "reciprocal": lambda xp, x: 1 / x,
    "rsqrt": lambda xp, x: 1 / xp.sqrt(x),
    **dict.fromkeys(["sign", "sgn"], lambda xp, x: xp.where(xp.isnan(x), 0, xp.sign(x))),
    "addcmul": lambda xp, x, a, b, value=1: x + _times(a, value) * b,
    "clamp": _clamp,
    "clamp_min": lambda xp, x, least: xp.maximum(x, least),
    "clamp_max": lambda xp, x, most: xp.minimum(x, most),
    "relu": lambda xp, x: xp.maximum(x, 0),
    "nan_to_num": _nan_to_num,
    "xlogy": lambda xp, x, y: _times_log(xp, x, xp.log(y), y),
    "sigmoid": _sigmoid,
    "softplus": lambda xp, x, beta=1, threshold=20: xp.where(
        _times(x, beta) > threshold, x, _times(xp.log1p(xp.exp(_times(x, beta))), 1 / beta)
    ),
    "binary_cross_entropy_with_logits": _cross_entropy,
    "elu": lambda xp, x, alpha=1, scale=1, input_scale=1: _times(
        xp.where(x > 0, x, alpha * xp.expm1(_times(x, input_scale))), scale
    ),
    "gelu": _gelu,
    "tanh_backward": lambda xp, g, y: g * (1 - y * y),
    "sigmoid_backward": lambda xp, g, y: g * (1 - y) * y,
    "softplus_backward": lambda xp, g, x, beta, threshold: xp.where(
        _times(x, beta) > threshold, g, g * _sigmoid(xp, _times(x, beta))
    ),
    "threshold_backward": lambda xp, g, x, threshold: xp.where(x <= threshold, 0, g),
    # Its second result is scratch space, which only the backward pass would read.
    "log_sigmoid_forward": lambda xp, x: [-_softplus(xp, -x), x],
    "log_sigmoid_backward": lambda xp, g, x, scratch: g * _sigmoid(xp, -x),
    "bitwise_and": lambda xp, x, y: x & y,
    "bitwise_or": lambda xp, x, y: x | y,
    "bitwise_xor": lambda xp, x, y: x ^ y,
    "bitwise_not": lambda xp, x: ~x,
    **dict.fromkeys(["mm", "bmm", "mv", "dot"], lambda xp, x, y: x @ y),
    "addmm": lambda xp, bias, x, y, beta=1, alpha=1: _times(bias, beta) + _times(x @ y, alpha),
}


def _comparison(compare: Callable[[Any, Any], Array]) -> Rule:
    def rule(xp: Any, _: Kind, x: Array, y: Any) -> Array:
        operands = (
            torch.empty([1][: t.ndim], dtype=getattr(torch, t.dtype.name), device="cpu")
            if hasattr(t, "dtype")
            else t
            for t in (x, y)
        )
        common = numpy_dtype(torch.result_type(*operands))
        return compare(cast(x, common), cast(y, common))

    return rule


def _where(xp: Any, out: Kind, condition: Array, x: Any, y: Any) -> Array:
    dtype = numpy_dtype(out.dtype)
    return xp.where(
        condition, *(t if hasattr(t, "dtype") else dtype.type(t) for t in (cast(x, dtype), cast(y, dtype)))
    )


def _split(xp: Any, _: Kind, x: Array, sizes: Any, axis: int = 0) -> list[Array]:
    if isinstance(sizes, int):
        sizes = [sizes] * -(-x.shape[axis] // sizes)
    return [
        x[_along(x, axis, slice(*ends))] for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])
    ]


def _concatenate(xp: Any, out: Kind, parts: Sequence[Array], axis: int = 0) -> Array:
    # torch passes over an empty vector among matrices.
    kept = [cast(part, numpy_dtype(out.dtype)) for part in parts if part.ndim == len(out.shape)]
    return xp.concatenate(kept, axis)


def _stack(xp: Any, out: Kind, parts: Sequence[Array], axis: int = 0) -> Array:
    index = (*[slice(None)] * (axis % len(out.shape)), None)
    return _concatenate(xp, out, [part[index] for part in parts], axis)


def _index(indices: Sequence[Array | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _put(
    xp: Any, _: Kind, x: Array, indices: Any, values: Array, accumulate: bool = False, *rest: Any
) -> Array:
    place = x.at[_index(indices)]
    return (place.add if accumulate else place.set)(cast(values, x.dtype))


def _scatter(xp: Any, x: Array, axis: int, index: Array, source: Any, adding: bool) -> Array:
    grid = list(np.indices(index.shape, sparse=True))
    grid[axis] = index
    values = source[tuple(map(slice, index.shape))] if hasattr(source, "dtype") else source
    place = x.at[tuple(grid)]
    return (place.add if adding else place.set)(values)


def _diagonal_scatter(
    xp: Any, _: Kind, x: Array, values: Array, offset: int = 0, first: int = 0, second: int = 1
) -> Array:
    rows, columns = np.nonzero(np.eye(x.shape[first], x.shape[second], offset))
    moved = xp.moveaxis(x, (first, second), (-2, -1)).at[..., rows, columns].set(values)
    return xp.moveaxis(moved, (-2, -1), (first, second))


def _pad(xp: Any, _: Kind, x: Array, widths: Sequence[int], value: float = 0) -> Array:
    ends = [(before, after, 0) for before, after in itertools.batched(widths, 2, strict=True)]
    return xp.lax.pad(x, x.dtype.type(value), [(0, 0, 0)] * (x.ndim - len(ends)) + ends[::-1])


def _spread(xp: Any, out: Kind, g: Array, axis: int, start: int, step: int) -> Array:
    """Zeros with `g` at every `step`-th place from `start`."""
    ends = [(0, 0, 0)] * g.ndim
    ends[axis] = start, out.shape[axis] - start - max(0, (g.shape[axis] - 1) * step + 1), step - 1
    return xp.lax.pad(g, g.dtype.type(0), ends)


def _select_backward(xp: Any, out: Kind, g: Array, _: Any, axis: int, index: Any) -> Array:
    length = out.shape[axis]
    chosen = (
        xp.arange(length).reshape(-1, *[1] * (len(out.shape) - 1 - axis % len(out.shape))) == index % length
    )
    return xp.where(chosen, xp.expand_dims(g, axis), 0)


def _reduction(name: str) -> Rule:
    def rule(
        xp: Any, out: Kind, x: Array, dim: Any = None, keepdim: bool = False, dtype: Any = None
    ) -> Array:
        x = x if name in ("all", "any") else cast(x, numpy_dtype(out.dtype))
        return getattr(xp, name)(x, _axes(x, dim), keepdims=keepdim)

    return rule


def _extreme(name: str) -> Rule:
    def rule(xp: Any, out: Kind, x: Array, dim: Any = None, keepdim: bool = False) -> Any:
        if hasattr(dim, "dtype"):
            return getattr(xp, f"{name}imum")(x, dim)
        values = getattr(xp, name)(x, _axes(x, dim), keepdims=keepdim)
        return values if dim is None else [values, getattr(xp, f"arg{name}")(x, dim, keepdims=keepdim)]

    return rule


def _sort(
    xp: Any, _: Kind, x: Array, dim: int = -1, descending: bool = False, stable: Any = None
) -> list[Array]:
    order = xp.argsort(x, dim, stable=True, descending=descending)
    return [xp.take_along_axis(x, order, dim), order]


def _variance(
    xp: Any, _: Kind, x: Array, dim: Any = None, correction: Any = 1, keepdim: bool = False
) -> Array:
    return xp.var(x, _axes(x, dim), ddof=1 if correction is None else correction, keepdims=keepdim)


def _log_sum_exp(xp: Any, x: Array, dim: Any) -> Array:
    top = xp.max(x, _axes(x, dim), keepdims=True)
    top = xp.where(xp.isfinite(top), top, 0)
    return top + xp.log(xp.sum(xp.exp(x - top), _axes(x, dim), keepdims=True))


def _norm(
    xp: Any, _: Kind, x: Array, order: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Array:
    if order != 2:
        raise Untranslatable(f"a norm of order {order}")
    return xp.sqrt(xp.sum(x * x, _axes(x, dim), keepdims=keepdim))


def _cholesky(xp: Any, _: Kind, x: Array, upper: bool = False, check_errors: bool = False) -> list[Array]:
    factor = xp.linalg.cholesky(x.mT if upper else x, symmetrize_input=False)
    return [factor.mT if upper else factor, xp.isnan(factor[..., -1, -1])]


def _solve_triangular(
    xp: Any, out: Kind, a: Array, b: Array, upper: bool, left: bool = True, unitriangular: bool = False
) -> Array:
    a, b = xp.broadcast_to(a, (*out.shape[:-2], *a.shape[-2:])), xp.broadcast_to(b, out.shape)
    return xp.lax.linalg.triangular_solve(a, b, left_side=left, lower=not upper, unit_diagonal=unitriangular)


def _filled(value: Callable[..., Any]) -> Rule:
    return lambda xp, out, *args, **_: xp.full(out.shape, value(*args), numpy_dtype(out.dtype))


_RESHAPES = "view _unsafe_view reshape unsqueeze squeeze"
_COPIES = "clone alias detach lift_fresh _to_copy"
_BLANKS = "zeros zeros_like new_zeros empty empty_like new_empty new_empty_strided zero"
OTHERS: dict[str, Rule] = {
    **dict.fromkeys(_RESHAPES.split(), lambda xp, out, x, *_: x.reshape(out.shape)),
    **dict.fromkeys(_COPIES.split(), lambda xp, out, x, **_: x),
    **dict.fromkeys(_BLANKS.split(), _filled(lambda *_: 0)),
    **dict.fromkeys(["ones", "ones_like", "new_ones"], _filled(lambda *_: 1)),
    **dict.fromkeys(
        ["full", "full_like", "new_full", "fill", "scalar_tensor"], _filled(lambda *args: args[-1])
    ),
    "copy": lambda xp, out, _, source, *rest: xp.broadcast_to(source, out.shape),
    "expand": lambda xp, out, x, *_, **__: xp.broadcast_to(x, out.shape),
    "repeat": lambda xp, _, x, counts: xp.tile(x, counts),
    "t": lambda xp, _, x: x.T,
    "transpose": lambda xp, _, x, first, second: x.swapaxes(first, second),
    "permute": lambda xp, _, x, order: x.transpose(tuple(order)),
    "flip": lambda xp, _, x, axes: xp.flip(x, tuple(axes)),
    "roll": lambda xp, _, x, shifts, axes=(): xp.roll(x, tuple(shifts), tuple(axes) or None),
    "select": lambda xp, _, x, axis, index: x[_along(x, axis, index)],
    "slice": lambda xp, _, x, axis=0, start=None, end=None, step=1: x[
        _along(x, axis, slice(start, end, step))
    ],
    "unbind": lambda xp, _, x, axis=0: [x[_along(x, axis, index)] for index in range(x.shape[axis])],
    **dict.fromkeys(["split", "split_with_sizes"], _split),
    "cat": _concatenate,
    "stack": _stack,
    "constant_pad_nd": _pad,
    "diagonal": lambda xp, _, x, offset=0, first=0, second=1: x.diagonal(offset, first, second),
    "tril": lambda xp, _, x, offset=0: xp.tril(x, offset),
    "triu": lambda xp, _, x, offset=0: xp.triu(x, offset),
    "index": lambda xp, _, x, indices: x[_index(indices)],
    "index_select": lambda xp, out, x, axis, index: x.take(index, axis).reshape(out.shape),
    "gather": lambda xp, out, x, axis, index, **_: xp.take_along_axis(
        x[tuple(slice(None if n == axis % x.ndim else size) for n, size in enumerate(out.shape))], index, axis
    ),
    **dict.fromkeys(["index_put", "_index_put_impl"], _put),
    "index_add": lambda xp, _, x, axis, index, y, alpha=1: x.at[_along(x, axis, index)].add(_times(y, alpha)),
    "scatter": lambda xp, _, x, axis, index, y: _scatter(xp, x, axis, index, y, adding=False),
    "scatter_add": lambda xp, _, x, axis, index, y: _scatter(xp, x, axis, index, y, adding=True),
    "select_scatter": lambda xp, _, x, y, axis, index: x.at[_along(x, axis, index)].set(y),
    "slice_scatter": lambda xp, _, x, y, axis=0, start=None, end=None, step=1: x.at[
        _along(x, axis, slice(start, end, step))
    ].set(y),
    "diagonal_scatter": _diagonal_scatter,
    "select_backward": _select_backward,
    "slice_backward": lambda xp, out, g, sizes, axis, start, end, step: _spread(
        xp, out, g, axis, slice(start, end).indices(sizes[axis])[0], step
    ),
    "diagonal_backward": lambda xp, out, g, _, *rest: _diagonal_scatter(xp, out, _zeros(xp, out), g, *rest),
    "where": _where,
    "masked_fill": lambda xp, out, x, mask, value: _where(xp, out, mask, value, x),
    "eq": _comparison(lambda x, y: x == y),
    "ne": _comparison(lambda x, y: x != y),
    "lt": _comparison(lambda x, y: x < y),
    "le": _comparison(lambda x, y: x <= y),
    "gt": _comparison(lambda x, y: x > y),
    "ge": _comparison(lambda x, y: x >= y),
    **{
        name: lambda xp, _, *operands, name=name: getattr(xp, name)(*operands)
        for name in ["isnan", "isinf", "logical_and", "logical_or", "logical_xor", "logical_not"]
    },
    **{name: _reduction(name) for name in ["sum", "mean", "prod", "all", "any"]},
    **{f"a{name}": _reduction(name) for name in ["max", "min"]},
    **{name: _extreme(name) for name in ["max", "min"]},
    "cumsum": lambda xp, out, x, axis, dtype=None: cast(x, numpy_dtype(out.dtype)).cumsum(axis),
    "cumprod": lambda xp, out, x, axis, dtype=None: cast(x, numpy_dtype(out.dtype)).cumprod(axis),
    "logsumexp": lambda xp, out, x, dim, keepdim=False: _log_sum_exp(xp, x, dim).reshape(out.shape),
    "logcumsumexp": lambda xp, _, x, dim: xp.lax.cumlogsumexp(x, dim % x.ndim),
    "var": _variance,
    "sort": _sort,
    "_log_softmax": lambda xp, _, x, dim, widen: x - _log_sum_exp(xp, x, dim),
    "_softmax": lambda xp, _, x, dim, widen: (
        (y := xp.exp(x - xp.max(x, dim, keepdims=True))) / xp.sum(y, dim, keepdims=True)
    ),
    "_softmax_backward_data": lambda xp, _, g, y, dim, dtype: y * (g - xp.sum(g * y, dim, keepdims=True)),
    "_log_softmax_backward_data": lambda xp, _, g, y, dim, dtype: (
        g - xp.exp(y) * xp.sum(g, dim, keepdims=True)
    ),
    "linalg_vector_norm": _norm,
    "linalg_cholesky_ex": _cholesky,
    "linalg_solve_triangular": _solve_triangular,
    "_linalg_eigh": lambda xp, _, x, side="L", vectors=True: list(
        xp.linalg.eigh(x, side, symmetrize_input=False)
    ),
}


def has_rule(operator: Any) -> bool:
    return operator.namespace == "aten" and (name_of(operator) in ARITHMETIC or name_of(operator) in OTHERS)


def name_of(operator: Any) -> str:
    return operator.overloadpacket.__name__


def apply(
    xp: Any, operator: Any, kinds: Sequence[Kind], args: Sequence[Any], kwargs: dict[str, Any]
) -> list[Array]:
    """The operator's results, which must be of these `kinds`."""
    if not has_rule(operator):
        raise Untranslatable(f"{operator} has no rule")
    name, dtypes = name_of(operator), [numpy_dtype(kind.dtype) for kind in kinds]
    try:
        if name in ARITHMETIC:
            found = ARITHMETIC[name](xp, *(cast(operand, dtypes[0]) for operand in args), **kwargs)
        else:
            found = OTHERS[name](xp, kinds[0], *args, **kwargs)
    except TypeError as cause:  # An overload with other arguments than the rule's.
        raise Untranslatable(f"{operator} has no rule for these arguments: {cause}") from cause
    return list(map(cast, found if isinstance(found, list) else [found], dtypes, strict=True))
