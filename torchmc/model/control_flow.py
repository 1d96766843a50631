"""Finds out, by experiment, whether a density would carry on after one of its checks failed."""

from collections.abc import Hashable
from itertools import takewhile
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from torchmc.model.density import PENALTY, Model
from torchmc.model.guard import Guard
from torchmc.model.masking import Masking, callers
from torchmc.torch_private import MATRIX_CHECKS, Validation
from torchmc_flows.bijection import differentiable

# Through these, an infinite term always leaves the total without a finite value.
_CONTAGIOUS = "Add Sub Neg Mul Sum Mean View Reshape Unsqueeze Squeeze Expand Stack Cat Clone ToCopy Alias"
_CONTAGIOUS_NODES = tuple(f"{name}Backward" for name in _CONTAGIOUS.split())


class _Failing(Guard):
    """Fails the first check in a `try` block that it has not `tried`; checks in a loop count once."""

    def __init__(self, tried: set[Hashable]) -> None:
        super().__init__()
        self._tried, self.failed = tried, False

    def passes(self, valid: Tensor, validation: Validation | None, caller: FrameType) -> bool:
        if caller.f_code in MATRIX_CHECKS:  # This branch raises nothing; the check that follows it does.
            return True
        frames = list(takewhile(lambda frame: frame.f_code is not Model.call.__code__, callers(caller)))
        site = tuple((frame.f_code, frame.f_lasti) for frame in frames)
        outside_torch = (f.f_code for f in frames if not f.f_globals.get("__name__", "").startswith("torch."))
        if self.failed or site in self._tried or not any(code.co_exceptiontable for code in outside_torch):
            return True
        self._tried.add(site)
        self.failed = True
        return False


def _catches_next(model: Model, parameters: Any, guard: _Failing) -> bool:
    try:
        with guard:
            returned = model.call(parameters)
    except ValueError, torch.linalg.LinAlgError:
        return False
    except Exception:  # A handler has raised an error of its own.
        return True
    value = torch.as_tensor(returned[0] if model.with_gradient else returned)
    # A handler that returns minus infinity does just what a flag does.
    return guard.failed and (value.requires_grad or bool((value > PENALTY).all()))


def catches_failures(model: Model, position: Tensor) -> bool:
    """Whether `log_prob` has a handler for a failed check or factorisation."""
    tried: set[Hashable] = set()
    with torch.enable_grad():
        flat = differentiable(position).requires_grad_(not model.with_gradient)
        parameters = model.parameters_at(flat)
        while not _catches_next(model, parameters, guard := _Failing(tried)):
            if not guard.failed:
                return False
    return True


def discards_terms(model: Model, position: Tensor) -> bool:
    """Whether some distribution's `log_prob` reaches the total by other ways than being added to it."""
    with torch.enable_grad(), Masking() as guard:
        total = model.value(differentiable(position).requires_grad_())
    added, waiting = set(), [total.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in added:
            added.add(node)
            if node.name().startswith(_CONTAGIOUS_NODES):
                waiting += [source for source, _ in node.next_functions]
    used = {term.grad_fn for term in guard.terms}
    # A term that is masked twice has only its last form in the total.
    inner = {source for node in used if node for source, _ in node.next_functions}
    return not used - inner <= added
