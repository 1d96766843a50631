"""How near constrained values lie to the end of what their dtype can hold, and the mass that lies beyond."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from torchmc.model.constraints import elementwise, ordered

_AT_THE_END = 1.5  # In nats.
_FURTHEST_EXTRAPOLATION = 5.0
_TOLERATED_ERRORS = 0.25  # A loss of mass within this many Monte Carlo standard errors moves no estimate.


def headroom(value: Tensor, constraint: Any) -> Tensor:
    """By how many nats each element could near its bound, or grow, before floating point gives out."""
    info, support = torch.finfo(value.dtype), constraint and elementwise(constraint)
    if support is None or support is constraints.real:
        return math.log(info.max) / 2 - value.abs().log()  # Densities square such values.
    room = math.log(info.max) - value.abs().log()

    def beside(gap: Tensor, size: Any) -> Tensor:
        step = (info.eps * torch.as_tensor(size).to(value).abs()).clamp_min(info.tiny)
        return room.minimum(gap.clamp_min(0).log() - step.log())

    lower, upper = (getattr(support, name, None) for name in ("lower_bound", "upper_bound"))
    lower, upper = (None if bound is None else torch.as_tensor(bound).to(value) for bound in (lower, upper))
    if lower is not None:
        room = beside(value - lower, lower)
    if upper is not None:
        room = beside(upper - value, upper if lower is None else upper.abs().maximum(lower.abs()))
    if support is constraints.simplex:
        room = beside(value, 0)
    if support is ordered:
        room = beside(value.diff(prepend=torch.full_like(value[..., :1], -math.inf)), value)
    if support is constraints.corr_cholesky:
        diagonal = torch.eye(value.shape[-1], dtype=torch.bool, device=value.device)
        room = beside(value.square(), 1).where(diagonal, room)
    return room


def tallies(room: Tensor) -> Tensor:
    """Counts over the first two axes: of draws at the end, in the last band, and in the last two."""
    band = -math.log(torch.finfo(room.dtype).eps) / 4
    return torch.stack([(~(room >= limit)).sum((0, 1)) for limit in (_AT_THE_END, band, 2 * band)])


def loses_mass(counts: Tensor, draws: int, ess: float) -> Tensor:
    """Whether the mass beyond the end could move an estimate, from the `tallies` of so many `draws`.

    A density that is a power of the distance to its bound falls by a constant factor from band to band.
    """
    at_the_end, last, both = counts.cpu().double()
    fall = (both - 2 * last).maximum(both.sqrt())
    beyond = last * (last / fall).clamp_max(_FURTHEST_EXTRAPOLATION)
    return (at_the_end > 0) & (beyond / draws > _TOLERATED_ERRORS / ess**0.5)
