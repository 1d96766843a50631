"""Every use of PyTorch's private API. Any release may change it, so each has a test that pins it."""

import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._functorch import _set_vmap_fallback_warning_enabled  # type: ignore[attr-defined]
from torch.distributions import Distribution, constraints
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
lazy from torch import _decomp, _inductor
lazy from torch.fx.experimental.proxy_tensor import make_fx

__all__ = ["tree_leaves", "tree_map", "tree_map_only"]

INDEX_PUT_IMPL = torch.ops.aten._index_put_impl_.default
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default
# Distributions pass each check's outcome to this function before they raise.
IS_ALL_TRUE = torch._is_all_true
# These branch on whether a matrix is symmetric before they get that far.
MATRIX_CHECKS = {
    constraints.positive_definite.check.__code__,
    constraints.positive_semidefinite.check.__code__,
}

_VMAP_LOCK = threading.RLock()


class DispatchMode(TorchDispatchMode):
    """Sees every operator that runs while it is active, those of the backward pass included."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping would import Dynamo, which takes a second.


def storage_id(tensor: Tensor) -> int:
    """Equal for tensors that share memory, for as long as one of them lives."""
    return tensor.untyped_storage()._cdata


def mutates(operator: Any) -> bool:
    return operator._schema.is_mutable


def distributions_validate() -> bool:
    """What `Distribution.set_default_validate_args` last set."""
    return Distribution._validate_args


class Validation(NamedTuple):
    """A distribution's check: of a value given to `method`, or with none, of one of its own arguments."""

    owner: Distribution
    constraint: constraints.Constraint
    method: FrameType | None


def validation_above(caller: FrameType) -> Validation | None:
    """The check whose outcome `caller` has passed to `IS_ALL_TRUE`, if it is a distribution's."""
    for frame in filter(None, [caller, caller.f_back]):
        if frame.f_code is Distribution.__init__.__code__:
            return Validation(frame.f_locals["self"], frame.f_locals["constraint"], None)
        if frame.f_code is Distribution._validate_sample.__code__:
            return Validation(frame.f_locals["self"], frame.f_locals["support"], frame.f_back)
    return None


def quiet_vmap(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`torch.vmap` loops over an operation that it has no rule for, and says so past the warning filters."""
    batched = torch.vmap(function, **options)

    def quietly(*tensors: Any) -> Any:
        with _VMAP_LOCK:
            _set_vmap_fallback_warning_enabled(False)
            try:
                return batched(*tensors)
            finally:
                _set_vmap_fallback_warning_enabled(True)

    return quietly


@contextmanager
def restoring_float32_precision() -> Iterator[None]:
    """The public getters resolve inheritance, so writing their values back would pin inherited ones."""
    before = torch.backends._get_fp32_precision_state()
    try:
        yield
    finally:
        torch.backends._set_fp32_precision_state(before)


@functools.cache
def _core_decompositions() -> Mapping[Any, Callable[..., Any]]:
    return dict(_decomp.core_aten_decompositions().items())


def core_decomposition(operator: Any) -> Callable[..., Any] | None:
    """The operator in terms of simpler ones, if torch has that. The first call takes a second."""
    return _core_decompositions().get(operator)


def inductor_compile(
    function: Callable[..., Sequence[Tensor]],
    example: list[Any],
    decompositions: Mapping[Any, Any],
    options: dict[str, Any],
) -> Callable[..., Sequence[Tensor]]:
    """Inductor's build for inputs like `example`, with none of `torch.compile`'s guards on each call."""
    graph = make_fx(function, decompositions, "fake", _allow_non_fake_inputs=True)(*example)
    return _inductor.compile(graph, example, options)
