"""Many small robust least-squares problems at once, by Levenberg-Marquardt.

Each problem's residuals depend on a few heads, which are linear in its weights.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Residuals beyond this count linearly, so that a wild point cannot decide a fit.
_ROBUST_SIZE = 1.0
_JACOBIAN_ELEMENTS = 2**20
_EXACT = 1e-14
_LEAST_GAIN = 0.02
_DROPPING_SHARE = 0.7  # Once fewer problems than this are moving, the rest are set aside.


def robust_loss(residual: Tensor) -> Tensor:
    """The mean pseudo-Huber loss along the last axis; near zero it is the mean square."""
    square = (residual / _ROBUST_SIZE).square().nan_to_num(1e30, 1e30)
    return 2 * _ROBUST_SIZE**2 * (square / (1 + (1 + square).sqrt())).mean(-1)


class Problems(NamedTuple):
    """`residual(heads, position, gradient)`, all `[problem, n]`, is to be made small.

    `features` is `[head, problem, feature, n]`, and weights are `[problem, head, feature]`. Weights are
    drawn towards `anchor` with strength `stiffness` times the loss, so an exact fit is not shrunk.
    """

    residual: Callable[[Sequence[Tensor], Tensor, Tensor], Tensor]
    position: Tensor
    gradient: Tensor
    features: Tensor
    anchor: Tensor
    stiffness: Tensor

    def heads(self, weights: Tensor) -> Sequence[Tensor]:
        return (weights.transpose(0, 1)[:, :, None] @ self.features).squeeze(2).unbind()

    def loss(self, weights: Tensor) -> Tensor:
        return robust_loss(self.residual(self.heads(weights), self.position, self.gradient))

    def linearise(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Residuals `[problem, n]`, and their slopes in each head."""
        with torch.enable_grad():
            heads = [head.requires_grad_() for head in self.heads(weights)]
            residual = self.residual(heads, self.position, self.gradient)
            slopes = torch.autograd.grad(residual.sum(), heads)
        return residual.detach(), torch.stack(slopes)

    def subset(self, rows: slice | Tensor) -> Problems:
        position, gradient, anchor = self.position[rows], self.gradient[rows], self.anchor[rows]
        return Problems(self.residual, position, gradient, self.features[:, rows], anchor, self.stiffness)


def reweighted(residual: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
    """Residuals and slopes whose plain least-squares step descends the robust loss."""
    root = (1 + (residual / _ROBUST_SIZE).square()) ** -0.25
    return (root * residual).nan_to_num(0, 0, 0), (root * slopes).nan_to_num(0, 0, 0)


def solve(problems: Problems, weights: Tensor, iterations: int) -> tuple[Tensor, Tensor]:
    """Improved weights, and each problem's loss with them."""
    width = max(1, _JACOBIAN_ELEMENTS // problems.features[:, 0].numel())
    chunks = [slice(start, start + width) for start in range(0, len(weights), width)]
    parts = [_descend(problems.subset(rows), weights[rows], iterations) for rows in chunks]
    return torch.cat([weights for weights, _ in parts]), torch.cat([loss for _, loss in parts])


def _descend(problems: Problems, weights: Tensor, iterations: int) -> tuple[Tensor, Tensor]:
    count = problems.position.shape[-1]

    def penalised(loss: Tensor, weights: Tensor) -> Tensor:
        return (loss + 1e-20).log() + (problems.stiffness * (weights - problems.anchor).square()).sum((1, 2))

    residual, slopes = problems.linearise(weights)
    loss = robust_loss(residual)
    damping = torch.full_like(loss, 1e-3)
    features = problems.features.transpose(0, 1).float().contiguous()
    moving = loss > _EXACT
    best, least, active = weights.clone(), loss.clone(), torch.arange(len(loss), device=loss.device)
    for _ in range(iterations):
        if moving.sum() < _DROPPING_SHARE * len(moving):
            problems, slopes = problems.subset(moving), slopes[:, moving]
            kept = active, weights, loss, residual, damping, features, moving
            active, weights, loss, residual, damping, features, moving = (t[moving] for t in kept)
        if not len(moving):
            break
        errors, rows = reweighted(residual, slopes)
        # The curvature only steers the search, so single precision will do for it.
        jacobian = (rows.transpose(0, 1).float().contiguous()[:, :, None] * features).flatten(1, 2)
        curvature = (jacobian @ jacobian.mT).double() / count
        ridge = (problems.stiffness * loss[:, None, None]).flatten(1)
        slope = (problems.features @ (rows * errors)[..., None]).transpose(0, 1).flatten(1) / count
        slope += ridge * (weights - problems.anchor).flatten(1)
        diagonal = curvature.diagonal(dim1=1, dim2=2)
        diagonal += ridge + damping[:, None] * (diagonal + 1e-2 * diagonal.mean(1, keepdim=True)) + 1e-12
        trial = weights - torch.linalg.solve_ex(curvature, slope).result.view_as(weights)
        trial_residual, trial_slopes = problems.linearise(trial)
        trial_loss = robust_loss(trial_residual)
        gain = penalised(loss, weights) - penalised(trial_loss, trial)
        better = gain > 0
        weights = torch.where(better[:, None, None], trial, weights)
        residual = torch.where(better[:, None], trial_residual, residual)
        slopes = torch.where(better[:, None], trial_slopes, slopes)
        loss = torch.where(better, trial_loss, loss)
        damping = torch.where(better, (damping / 5).clamp_min(1e-6), damping * 20)
        moving &= (loss > _EXACT) & ~(gain.abs() < _LEAST_GAIN) & (damping < 10)
        best[active], least[active] = weights, loss
        if not moving.any():
            break
    return best, least
