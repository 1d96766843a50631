"""Whether two ways of computing the same thing agree, up to rounding."""

from typing import Any

import torch
from torch import Tensor

from torchmc_flows import Point

_ROUNDING_STEPS = 16
# Large terms that cancel leave errors that the total does not show, and float32 is refused only beyond these.
_HIDDEN_ROUNDING = {torch.float32: 0.25}


def matching(first: Any, second: Any) -> Tensor:
    """Marks the chains in which two tuples of `[chain, ...]` tensors match."""
    matches = []
    for a, b in zip(first, second, strict=True):
        a, b = a.reshape(len(a), -1), b.reshape(len(b), -1)
        same = a == b
        if a.is_floating_point():
            size = 1 + b.nan_to_num(0, 0, 0).abs().amax(-1, keepdim=True)
            same |= (a - b).abs() <= torch.finfo(a.dtype).eps ** 0.25 * size
            same |= ~(a.isfinite() | b.isfinite())
        matches.append(same.all(-1))
    return torch.stack(matches).all(0)


def matching_heights(first: Tensor, second: Tensor) -> Tensor:
    """As `matching` for log densities `[chain]`, by how much they differ between chains.

    Their size is mostly a constant, beside which a whole term could go missing unnoticed.
    """
    finite, eps = second.isfinite(), torch.finfo(second.dtype).eps
    spread = (second.where(finite, -torch.inf).max() - second.where(finite, torch.inf).min()).clamp_min(0)
    allowed = eps**0.25 * (1 + spread) + _ROUNDING_STEPS * eps * second.abs()
    close = (first - second).abs() <= allowed + _HIDDEN_ROUNDING.get(second.dtype, 0)
    return torch.where(finite, close, ~first.isfinite())


def most(chains: Tensor) -> bool:
    """Rounding can tip a comparison in one chain, while a wrong graph is wrong in all of them."""
    return bool(chains.float().mean() >= 0.75)


def agree(first: Any, second: Any) -> bool:
    return most(matching(first, second))


def same_density(first: Point, second: Point) -> bool:
    """For two evaluations at the same positions. A gradient counts only where the density is finite."""
    gradients = ([point.gradient.nan_to_num(0, 0, 0)] for point in (first, second))
    slopes = matching(*gradients) | ~second.log_density.isfinite()
    return bool(matching_heights(first.log_density, second.log_density).all()) and most(slopes)
