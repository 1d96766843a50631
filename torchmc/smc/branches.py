"""Takes a density's mixtures apart, so that each component can be climbed by itself.

In many dimensions a narrow component leaves no trace in the density, or its gradient, outside a tiny
share of the space. Where the model sums components by `logsumexp` or `logaddexp`, that needs no luck.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchmc.model.density import Density, over_chains
from torchmc.model.route import Route, without_walls
from torchmc.model.tracing import Untraceable, record

_SUMS = {torch.logsumexp, torch.special.logsumexp, Tensor.logsumexp}
_PAIRS = {torch.logaddexp, Tensor.logaddexp}
_GOLDEN = 0.6180339887


def _along(input: Tensor, dim: Any, keepdim: bool = False) -> tuple[Tensor, Any, bool]:
    return input, dim[0] if isinstance(dim, tuple | list) and len(dim) == 1 else dim, keepdim


class _Choosing(TorchFunctionMode):
    """Replaces each sum of exponentials by one of its terms, which the number `lot` in (0, 1) decides."""

    def __init__(self, lot: Tensor) -> None:
        super().__init__()
        self._lot, self.choices = lot, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, dim = kwargs or {}, None
        if func in _PAIRS and len(args) == 2:
            terms, dim, keepdim = torch.stack(torch.broadcast_tensors(*args)), 0, False
        elif func in _SUMS and "axis" not in kwargs:
            terms, dim, keepdim = _along(*args, **kwargs)
        if not isinstance(dim, int) or not terms.dim() or not terms.requires_grad:
            return func(*args, **kwargs)
        first = terms.narrow(dim, 0, 1)
        numbers = torch.arange(self.choices, self.choices + first.numel(), device=terms.device).view(
            first.shape
        )
        self.choices += first.numel()
        turns = self._lot * (1 + 1000 * (numbers * _GOLDEN % 1))
        chosen = terms.gather(dim, (turns % 1 * terms.shape[dim]).long() % terms.shape[dim])
        return chosen if keepdim else chosen.squeeze(dim)


def branches(route: Route, position: Tensor) -> Density | None:
    """A density of rows `[n, d + 1]`, whose last column picks the components; None if there are none."""
    choices = []

    def evaluate(row: Tensor) -> tuple[Tensor, Tensor]:
        with _Choosing(row[-1]) as choosing:
            value, gradient = route.care.evaluate(route.model, row[:-1])
        choices.append(choosing.choices)
        return value, torch.nn.functional.pad(gradient, (0, 1))

    try:
        recording = record(evaluate, [torch.nn.functional.pad(position, (0, 1))])
    except Untraceable:
        return None
    return Density.of(recording, without_walls(over_chains(recording))) if any(choices) else None
