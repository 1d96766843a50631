"""Limited-memory BFGS for a batch of starts, each with its own history and step length."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc.kernels import select
from torchmc.model.starts import is_finite
from torchmc.trees import each, joined
from torchmc_flows import Point, Target

_MEMORY = 8
_FIRST_STRIDE = 0.01
_LEAST_RISE = 1e-6
_MOST_REFUSALS = 10


class Summits(NamedTuple):
    """Where each climb ended, and the density's `width` there, as a multiple of the unit of length."""

    point: Point
    width: Tensor


class _Climbers(NamedTuple):
    """`moves` and the `bends` of the gradient over them are `[n, memory, d]`, newest first, or zero."""

    point: Point
    moves: Tensor
    bends: Tensor
    variance: Tensor
    length: Tensor
    refusals: Tensor


def _direction(climbers: _Climbers, slope: Tensor) -> Tensor:
    inverses = (1 / (climbers.moves * climbers.bends).sum(-1, True)).nan_to_num(0, 0, 0)
    history, shares = list(zip(*(t.unbind(1) for t in (*climbers[1:3], inverses)), strict=True)), []
    for move, bend, inverse in history:
        shares.append(inverse * (move * slope).sum(-1, True))
        slope = slope - shares[-1] * bend
    slope = climbers.variance[:, None] * slope
    for (move, bend, inverse), share in zip(history[::-1], shares[::-1], strict=True):
        slope = slope + move * (share - inverse * (bend * slope).sum(-1, True))
    return slope


def _advanced(climbers: _Climbers, target: Target, unit: Tensor) -> tuple[_Climbers, Tensor]:
    """One trial step each. Also marks those that have arrived."""
    point, moves, bends, variance, length, refusals = climbers
    slope = point.gradient * unit
    direction = _direction(climbers, slope)
    move = length[:, None] * direction
    trial = target(point.position + unit * move)
    better = is_finite(trial) & (trial.log_density > point.log_density)
    bend = slope - trial.gradient * unit
    curvature = (move * bend).sum(-1)
    concave = better & (curvature > 1e-4 * move.norm(dim=-1) * bend.norm(dim=-1))
    if moves.shape[1] < _MEMORY:  # Early steps need not work through a history that is still empty.
        moves, bends = (torch.nn.functional.pad(t, (0, 0, 0, 1)) for t in (moves, bends))
    pushed = (torch.cat([new[:, None], old[:, :-1]], 1) for new, old in ((move, moves), (bend, bends)))
    arrived = ((direction * slope).sum(-1).abs() < _LEAST_RISE) & moves[:, 0].any(-1)
    moves, bends = select(concave, tuple(pushed), (moves, bends))
    return _Climbers(
        select(better, trial, point),
        moves,
        bends,
        variance=torch.where(concave, curvature / bend.square().sum(-1), variance),
        length=torch.where(concave, 1, torch.where(better, 2.5 * length, length / 5)),
        refusals=torch.where(better, 0, refusals + 1),
    ), arrived | (refusals >= _MOST_REFUSALS)


def climb(
    target: Target, point: Point, unit: Tensor, iterations: int, stop: Callable[[Point], Tensor] | None = None
) -> Summits:
    """Ascend from finite `point` `[n, d]`, or until `stop`. `unit` `[d]` is each coordinate's scale."""
    history = point.position.new_zeros(len(point.position), 1, len(unit))
    variance = _FIRST_STRIDE / (point.gradient * unit).norm(dim=-1).clamp_min(1e-20)
    climbers = _Climbers(
        point, history, history, variance, torch.ones_like(variance), torch.zeros_like(variance)
    )
    ends = []
    for _ in range(iterations):
        if not len(climbers.variance):
            break
        climbers, arrived = _advanced(climbers, target, unit)
        if stop:
            arrived |= stop(climbers.point)
        if arrived.any():
            ends.append(each(lambda t: t[arrived], Summits(climbers.point, climbers.variance.sqrt())))  # noqa: B023
            climbers = each(lambda t: t[~arrived], climbers)  # noqa: B023
    return joined(Summits(climbers.point, climbers.variance.sqrt()), *ends)
