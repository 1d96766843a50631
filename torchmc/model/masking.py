"""Keeps a failure in a branch that the density does not take from spoiling the branch that it does."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.distributions import MixtureSameFamily, constraints

from torchmc.model.guard import Guard, is_log_prob
from torchmc.model.layout import spans
from torchmc.torch_private import DispatchMode, Validation, mutates, tree_map_only

aten = torch.ops.aten
_SCALINGS = {aten.mul, aten.div}
_PRODUCTS = {aten.mm, aten.mv, aten.bmm, aten.dot}


def callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


@dataclass(eq=False)
class _Term:
    """One call of a distribution's `log_prob`. Once `frame` has ended, `latest` is what it returned."""

    frame: FrameType
    checks: list[Tensor]
    latest: Tensor | None = None


class Masking(Guard):
    """A distribution's `log_prob` is minus infinity at just those elements that fail its checks.

    `torch.where`, a mask or a mixture can then discard them. A check that no such term takes up is a flag.
    """

    def __init__(self) -> None:
        super().__init__()
        self._arguments: dict[int, tuple[Any, list[Tensor]]] = {}
        self._running: list[_Term] = []
        self._masked: dict[int, tuple[Tensor, Tensor, list[Tensor]]] = {}
        self._unused: dict[int, Tensor] = {}
        self.terms: list[Tensor] = []

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self.flags += [valid.all() for valid in self._unused.values()]

    def passes(self, valid: Tensor, validation: Validation | None, caller: FrameType) -> bool:
        if validation is None:
            return super().passes(valid, validation, caller)
        owner, constraint, method = validation
        # A mixture asks that a value suit all of its components, each of which has its own check.
        mixed = method and isinstance(owner, MixtureSameFamily)
        checks = [] if constraint is constraints.real or mixed else [valid]
        self._unused |= {id(check): check for check in checks}
        # Holding the distribution keeps its id from being reused.
        _, arguments = self._arguments.setdefault(id(owner), (owner, []))
        if method is None:
            arguments += checks
        elif is_log_prob(method, owner) and (checks := arguments + checks):
            self._running.append(_Term(method, checks))
        return True

    def call(self, func: Any, args: Any, kwargs: dict[str, Any], caller: FrameType) -> Any:
        while self._running and self._running[-1].frame not in callers(caller):
            self._mask(self._running.pop())
        if self._masked:
            args, kwargs = tree_map_only(Tensor, self._substituted, (args, kwargs))
        result = super().call(func, args, kwargs, caller)
        if isinstance(result, Tensor):
            for term in self._running:
                term.latest = result
        return result

    def _mask(self, term: _Term) -> None:
        if (returned := term.latest) is None:
            return
        _, masked, checks = self._masked.get(id(returned), (None, returned, []))
        for valid in term.checks:
            if spans(valid.shape, returned.shape):
                masked, checks = masked.where(valid.to(masked.device), -math.inf), [*checks, valid]
        self._masked[id(returned)] = returned, masked, checks
        self.terms.append(masked)

    def _substituted(self, tensor: Tensor) -> Tensor:
        _, masked, checks = self._masked.get(id(tensor), (None, tensor, []))
        for valid in checks:
            self._unused.pop(id(valid), None)
        return masked


class DroppingNaN(DispatchMode):
    """A backward pass in which zero times anything is zero.

    A branch that is not taken gets a zero cotangent, which autograd multiplies by that branch's slope even
    where the slope is infinite or NaN.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        packet = func.overloadpacket
        if packet in _PRODUCTS:
            args = [t.nan_to_num(0, 0, 0) for t in args]
        result = func(*args, **(kwargs or {}))
        scales = packet in _SCALINGS or (torch.Tag.pointwise in func.tags and "backward" in packet.__name__)
        if scales and not mutates(func) and result.is_floating_point():
            return result.nan_to_num(0, math.inf, -math.inf)
        return result
