"""What happens to the user's torch calls while their density runs, and to those that would raise."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, constraints
from torch.overrides import TorchFunctionMode

from torchmc.model.tracing import FROM_LISTS
from torchmc.torch_private import (
    IS_ALL_TRUE,
    MATRIX_CHECKS,
    Validation,
    distributions_validate,
    tree_leaves,
    validation_above,
)
from torchmc.trees import each, leaves

_REPORTING_VERSIONS = {
    torch.linalg.cholesky: torch.linalg.cholesky_ex,
    torch.linalg.inv: torch.linalg.inv_ex,
    torch.linalg.solve: torch.linalg.solve_ex,
    torch.inverse: torch.linalg.inv_ex,
    Tensor.inverse: torch.linalg.inv_ex,
}
# Unlike arithmetic, these refuse to mix dtypes, which the parameters and the data need not share.
_PRODUCTS = {
    *(
        getattr(owner, name)
        for owner in (torch, Tensor)
        for name in ("matmul", "mm", "mv", "bmm", "dot", "inner")
    ),
    Tensor.__matmul__,
    Tensor.__rmatmul__,
    torch.einsum,
    torch.nn.functional.linear,
    torch.linalg.solve,
    torch.linalg.solve_triangular,
}
# Their gradients find the extreme again by equality, which a compiler's other rounding can break.
_EXTREMES = {
    getattr(owner, name): getattr(torch, name.removeprefix("a"))
    for owner in (torch, Tensor)
    for name in ("max", "min", "amax", "amin", "median")
}
STATEFUL = (
    "log_prob is random or changes its own state, so it is not one density. Put modules in eval() mode "
    "(dropout, batch norm) and use the whole data set, not minibatches."
)
_VALIDATION_LOCK = threading.RLock()


def trains_batch_norm(func: Any, args: Any, kwargs: dict[str, Any], caller: FrameType) -> bool:
    """Whether this call is the first by which a normalisation layer would change its own statistics."""
    if func is Tensor.add_:
        return caller.f_code is nn.BatchNorm1d.forward.__code__
    if func is nn.functional.instance_norm:
        return kwargs["use_input_stats"] and kwargs["running_mean"] is not None
    return func is nn.functional.batch_norm and kwargs["training"] and args[1] is not None


def is_log_prob(frame: FrameType, owner: Distribution) -> bool:
    """Importing Pyro replaces one of torch's methods by a function of another name."""
    return frame.f_code.co_name == "log_prob" or frame.f_code is getattr(owner.log_prob, "__code__", None)


def _narrows_to_scalars(caller: FrameType, value: Any, dtype: Any = None, device: Any = None) -> bool:
    """`Gamma(2, 1)` holds float32 scalars on the host, and would round a value and copy it there."""
    floats = isinstance(value, Tensor) and value.is_floating_point() and dtype and dtype.is_floating_point
    owner = caller.f_locals.get("self") if floats and device else None
    return (
        isinstance(owner, Distribution)
        and is_log_prob(caller, owner)
        and not owner.batch_shape + owner.event_shape
    )


def _stacked(nested: Any, device: torch.device) -> Tensor:
    if isinstance(nested, list | tuple):
        return torch.stack([_stacked(part, device) for part in nested])
    return torch.as_tensor(nested, device=device)


def _by_index(extreme: Any, input: Tensor, dim: Any = (), keepdim: bool = False) -> Tensor:
    axes = sorted(
        axis % input.dim() for axis in ([dim] if isinstance(dim, int) else dim or range(input.dim()))
    )
    found = extreme(input.movedim(axes, list(range(len(axes)))).flatten(0, len(axes) - 1), 0).values
    return found.view([1 if axis in axes else n for axis, n in enumerate(input.shape)]) if keepdim else found


class Guard(TorchFunctionMode):
    """Distribution checks and factorisations add to `flags`, since raising would stop all chains."""

    def __init__(self) -> None:
        super().__init__()
        self.flags: list[Tensor] = []

    def passes(self, valid: Tensor, validation: Validation | None, caller: FrameType) -> bool:
        """Take note of a check's outcome for each element. False lets the caller raise as usual."""
        # A NaN needs no flag to spoil the density.
        if not (validation and validation.constraint is constraints.real):
            self.flags.append(valid.all())
        return True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(func, args, kwargs or {}, sys._getframe(1))

    def call(self, func: Any, args: Any, kwargs: dict[str, Any], caller: FrameType) -> Any:
        if func is IS_ALL_TRUE:
            return self.passes(args[0], validation_above(caller), caller)
        if func is Tensor.__bool__ and caller.f_code in MATRIX_CHECKS:
            return self.passes(args[0], None, caller)
        if trains_batch_norm(func, args, kwargs, caller):
            raise ValueError(STATEFUL)
        if func in FROM_LISTS and args and isinstance(args[-1], list | tuple):
            parts = [part for part in tree_leaves(args[-1]) if isinstance(part, Tensor)]
            if parts and not any(part.dim() for part in parts):
                like = args[0] if func is Tensor.new_tensor else None
                stack = _stacked(
                    args[-1], kwargs.get("device") or (parts[0] if like is None else like).device
                )
                return stack.to(kwargs.get("dtype") or (stack if like is None else like).dtype)
        if func is torch.as_tensor and len(args) == 1 and _narrows_to_scalars(caller, *args, **kwargs):
            return args[0].to(torch.promote_types(args[0].dtype, kwargs["dtype"]))
        if func in _EXTREMES and args and args[0].requires_grad and args[0].dim():
            values_only = func.__name__.startswith("a") or (len(args) == 1 and not kwargs)
            if values_only and kwargs.keys() <= {"dim", "keepdim"}:
                return _by_index(_EXTREMES[func], *args, **kwargs)
        if func in _PRODUCTS and {t.dtype for t in leaves(args)} == {torch.float32, torch.float64}:
            args = each(Tensor.double, args)
        if func in _REPORTING_VERSIONS:
            result, status = _REPORTING_VERSIONS[func](*args, **kwargs)
            if not self.passes(status == 0, None, caller):
                raise torch.linalg.LinAlgError(f"{func.__name__}: the matrix has no such factorisation.")
            return result
        return func(*args, **kwargs)


class Raising(Guard):
    """Failures raise, so that the user's own handlers see them."""

    failed = False

    def passes(self, valid: Tensor, validation: Validation | None, caller: FrameType) -> bool:
        passed = bool(valid.all())
        self.failed |= not passed
        return passed


@contextmanager
def validating() -> Iterator[None]:
    """Switch distribution checks on: without them a value outside a support can get a finite density."""
    with _VALIDATION_LOCK:
        before = distributions_validate()
        Distribution.set_default_validate_args(True)
        try:
            yield
        finally:
            Distribution.set_default_validate_args(before)
