"""Turns the failures that would stop every chain into a flag for the one chain that met them."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode

from torchmc.torch_private import IS_ALL_TRUE, MATRIX_CHECKS, distributions_validate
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
STATEFUL = (
    "log_prob is random or changes its own state, so it is not one density. Put modules in eval() mode "
    "(dropout, batch norm) and use the whole data set, not minibatches."
)
_VALIDATION_LOCK = threading.RLock()


class Guard(TorchFunctionMode):
    """While active, distribution checks and factorisations append to `checks` instead of raising."""

    def __init__(self) -> None:
        super().__init__()
        self.checks: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is IS_ALL_TRUE or (func is Tensor.__bool__ and sys._getframe(1).f_code in MATRIX_CHECKS):
            self.checks.append(args[0].all())
            return True
        if func is torch.nn.functional.batch_norm and kwargs["training"] and args[1] is not None:
            raise ValueError(STATEFUL)
        if func in _PRODUCTS and {t.dtype for t in leaves(args)} == {torch.float32, torch.float64}:
            args = each(Tensor.double, args)
        if func in _REPORTING_VERSIONS:
            result, status = _REPORTING_VERSIONS[func](*args, **(kwargs or {}))
            self.checks.append((status == 0).all())
            return result
        return func(*args, **(kwargs or {}))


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
