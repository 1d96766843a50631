"""Fits each coordinate's law given a few others, by the Fisher divergence, and picks those others.

A coordinate whose conditional law is normal gives a residual of zero at every point, however the points
were drawn. Fits therefore reach into tails that the chains have barely seen. Data are `[d, n]`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc.adaptation.least_squares import Problems, reweighted, solve
from torchmc_flows import Layer, Warp
from torchmc_flows.iaf import CURVED_HEADS, HEADS, conditional

PARENTS = 4
_EXACT_LOSS = 1e-4
_NEGLIGIBLE_LOSS = 0.01
_WORTHWHILE_GAIN = 0.08  # In the logarithm of the loss, for one more parent.
_EFFECTIVE_POINTS = 200


class Conditionals(NamedTuple):
    """Per child: `parents` and which slots are `used`, `[child, p]`, and weights `[child, head, 1 + p]`."""

    parents: Tensor
    used: Tensor
    weights: Tensor


class Merits(NamedTuple):
    """Per child: its loss, and by how much the log loss rises without each parent, or without curvature."""

    loss: Tensor
    parents: Tensor
    curvature: Tensor


def _conditional_residual(heads: Sequence[Tensor], position: Tensor, gradient: Tensor) -> Tensor:
    shift, log_scale = conditional(heads)
    scale = log_scale.exp()
    return scale * gradient + (position - shift) / scale


def _single_residual(heads: Sequence[Tensor], position: Tensor, gradient: Tensor) -> Tensor:
    log_precision, mean = heads
    scale = (log_precision / -2).exp()
    return scale * gradient + (position - mean) / scale


def _problems(position: Tensor, gradient: Tensor, inputs: Tensor) -> Problems:
    """For children `[child, n]` with their parents' values `[child, p, n]`."""
    straight = torch.cat([torch.ones_like(position)[:, None], inputs], 1)
    features = torch.stack([*[straight] * (HEADS - 1), straight.square()])
    slots = inputs.shape[1]
    anchor = Layer.identity(slots, len(position), position).weights.permute(2, 1, 0)
    # Prior widths: log precisions span decades in a hierarchy, and bends are rare.
    widths = position.new_tensor([3.0, 1.0, 1.0, 0.5, 0.3, 0.3])[:, None].repeat(1, 1 + slots)
    widths[[0, 2], 0] = 10.0
    return Problems(
        _conditional_residual, position, gradient, features, anchor, widths**-2 / _EFFECTIVE_POINTS
    )


def unconditional(position: Tensor, gradient: Tensor, slots: int) -> Conditionals:
    weights = Layer.identity(slots, len(position), position).weights.permute(2, 1, 0).clone()
    scale = (
        (position.abs().median(1).values / gradient.abs().median(1).values)
        .sqrt()
        .nan_to_num(1, 1)
        .clamp(1e-6, 1e6)
    )
    weights[:, [0, 2], 0] -= 2 * scale.log()[:, None]
    parents = torch.zeros(len(position), slots, dtype=torch.long, device=position.device)
    return Conditionals(parents, parents.bool(), weights)


def promise(
    position: Tensor, gradient: Tensor, fit: Conditionals, inputs: Tensor, candidates: Tensor
) -> Tensor:
    """The share of each child's loss that each candidate parent would remove, to first order."""
    weights = fit.weights[..., : 1 + inputs.shape[1]]
    errors, slopes = reweighted(*_problems(position, gradient, inputs).linearise(weights))
    candidates = candidates.clamp(-4, 4)  # Or a heavy-tailed candidate would explain any one wild point.
    bends = candidates.square() - candidates.square().mean(1, keepdim=True)

    def explained(slope: Tensor, values: Tensor) -> Tensor:
        return ((errors * slope) @ values.T).square() / (slope.square() @ values.square().T + 1e-30)

    shift = slopes[1] + slopes[3]
    total = (
        explained(slopes[0] + slopes[2], candidates) + explained(shift, candidates) + explained(shift, bends)
    )
    return total / (errors.square().sum(1, keepdim=True) + 1e-30)


def choose_parents(
    position: Tensor, gradient: Tensor, children: Tensor, candidates: Tensor, slots: int, iterations: int
) -> Conditionals:
    """Add to each child its most promising parent, refit, and repeat while that pays."""
    own, force, values = position[children], gradient[children], position[candidates]
    fit = unconditional(own, force, slots)
    loss = _problems(own, force, own[:, None][:, :0]).loss(fit.weights[..., :1])
    barred = children[:, None] == candidates
    # The best of many useless candidates explains this much by chance.
    chance = (2 + math.log(len(candidates))) / _EFFECTIVE_POINTS
    active = torch.arange(len(children), device="cpu")
    for slot in range(min(slots, len(candidates))):
        current = Conditionals(*(t[active] for t in fit))
        shares = promise(own[active], force[active], current, position[current.parents[:, :slot]], values)
        share, best = shares.masked_fill(barred[active], 0).max(1)
        hopeful = (share > chance) & (loss[active] > _EXACT_LOSS)
        active, best = active[hopeful], best[hopeful]
        if not len(active):
            break
        parents = torch.cat([fit.parents[active, :slot], candidates[best, None]], 1)
        problems = _problems(own[active], force[active], position[parents])
        weights, new_loss = solve(problems, fit.weights[active, :, : slot + 2], iterations)
        gain = (loss[active] / new_loss.clamp_min(_EXACT_LOSS / 2)).log()
        paid = gain > _WORTHWHILE_GAIN
        active = active[paid]
        fit.parents[active, : slot + 1] = parents[paid]
        fit.weights[active, :, : slot + 2] = weights[paid]
        fit.used[active, slot], loss[active], barred[active, best[paid]] = True, new_loss[paid], True
    return fit


def _posed(
    position: Tensor, gradient: Tensor, children: Tensor, fit: Conditionals
) -> tuple[Problems, Tensor]:
    """The problems and their weights, less the slots that no child uses."""
    slots = int(fit.used.sum(1).max())
    inputs = position[fit.parents[:, :slots]] * fit.used[:, :slots, None]
    return _problems(position[children], gradient[children], inputs), fit.weights[..., : 1 + slots]


def refine(
    position: Tensor, gradient: Tensor, children: Tensor, fit: Conditionals, iterations: int
) -> Conditionals:
    """New weights for the same parents.

    Where one normal factor does as well as two, it is used alone: two factors that agree over the data
    can part ways far beyond it.
    """
    problems, weights = _posed(position, gradient, children, fit)
    weights, loss = solve(problems, weights, iterations)
    anchor = torch.zeros_like(problems.anchor[:, :2])
    single = Problems(_single_residual, *problems[1:3], problems.features[:2], anchor, problems.stiffness[:2])
    start = torch.where(weights[:, :1, :1] > weights[:, 2:3, :1], weights[:, :2], weights[:, 2:4])
    lone, lone_loss = solve(single, start, iterations)
    # Two equal halves of the factor.
    lone[:, 0, 0] -= math.log(2)
    doubled = torch.cat([lone, lone, torch.zeros_like(lone)], 1)
    weights = torch.where((lone_loss < 1.05 * loss + 1e-9)[:, None, None], doubled, weights)
    return fit._replace(weights=torch.cat([weights, fit.weights[..., weights.shape[-1] :]], -1))


def merits(position: Tensor, gradient: Tensor, children: Tensor, fit: Conditionals) -> Merits:
    problems, weights = _posed(position, gradient, children, fit)
    loss = problems.loss(weights)

    def rise(heads: list[int], slots: slice) -> Tensor:
        without = weights.clone()
        without[:, heads, slots] = 0
        return ((problems.loss(without) + _NEGLIGIBLE_LOSS) / (loss + _NEGLIGIBLE_LOSS)).log().clamp(0, 5)

    parents = position.new_zeros(fit.parents.shape)
    for slot in range(weights.shape[-1] - 1):
        parents[:, slot] = rise(list(range(HEADS)), slice(1 + slot, 2 + slot))
    return Merits(loss, parents, rise(CURVED_HEADS, slice(1, None)))


def fit_warp(position: Tensor, gradient: Tensor, iterations: int) -> Warp:
    """The skew and tail weight that each coordinate has left after the layers."""
    start = position.new_zeros(len(position), len(Warp._fields), 1)
    features = position.new_ones(()).expand(len(Warp._fields), len(position), 1, position.shape[1])
    widths = position.new_tensor([[3.0], [3.0], [0.3], [0.3], [0.3]])

    def residual(heads: Sequence[Tensor], position: Tensor, gradient: Tensor) -> Tensor:
        return Warp(*heads).residual(position, gradient)

    problems = Problems(residual, position, gradient, features, start, widths**-2 / _EFFECTIVE_POINTS)
    return Warp(*solve(problems, start, iterations)[0].squeeze(-1).T.contiguous())
