"""Finds axes along which a scale's children are independent, when they lean on each other along the model's.

Given its scale `s`, a time series, a spatial field or a spline has a precision near `A / s^2 + B`. The
eigenvectors that `A` and `B` share turn it into a plain hierarchy, which the flow undoes.
"""

from functools import partial

import torch
from torch import Tensor

from torchmc.adaptation.conditionals import PARENTS
from torchmc.trees import on_host, placed
from torchmc_flows import Basis, Point, Target, pull_back

_LARGEST = 4096  # The basis is dense.
SMALL = 256  # Up to this dimension, it adds little to a tick.
_PROBES = 32
_NUDGE = 0.25  # Of a coordinate's own scale.
_STEADY = 0.6
_LEAST_PULL, _LEAST_SHARE = 0.7, 0.02
_COUPLED, _NONE = 0.1, 1e-4


def _evenly(count: int, like: Tensor) -> Tensor:
    return torch.arange(_PROBES, device=like.device) * count // _PROBES


def _scales(target: Target, points: Point) -> Tensor:
    """The coordinates over whose range the curvature changes most, by second differences of the score."""
    position, _, gradient = points
    rows = _evenly(len(position), position)
    here, move = position[rows], _NUDGE * (position[rows.roll(_PROBES // 2 + 1)] - position.mean(0))

    def pulls(move: Tensor) -> tuple[Tensor, Tensor]:
        around = target(torch.cat([here + move, here - move])).gradient.reshape(2, _PROBES, -1).sum(0)
        third = (around - 2 * gradient[rows]).nan_to_num(0, 0, 0) / _NUDGE**2
        return third.median(0).values.abs() * position.std(0), third.sign().mean(0).abs()

    # A scale that moves makes its children look like scales, so the suspects are then held still.
    most = min(PARENTS, position.shape[1] // 3)
    pull, agreement = pulls(move.index_fill(1, pulls(move)[0].topk(most).indices, 0))
    pull, scales = (pull * (agreement >= _STEADY)).topk(most)
    return scales[pull > (_LEAST_SHARE * pull[:1]).clamp_min(_LEAST_PULL)]


def _precision(target: Target, at: Tensor, widths: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Part of minus the Hessian, on the host and in units of `widths`."""
    probes = at.repeat(len(rows), 1).scatter_add(1, rows[:, None], widths[rows, None])
    scores = on_host((target(torch.cat([probes, at[None]])).gradient * widths)[:, columns])
    return scores[-1] - scores[:-1]


def _coupling(target: Target, at: Tensor, widths: Tensor, block: Tensor) -> Tensor:
    """For some coordinates of the `block`, about the sum of their squared partial correlations."""
    some = _evenly(len(block), block)
    rows = _precision(target, at, widths, block[some], block)
    return (rows / rows.gather(1, some.cpu()[:, None])).square().sum(1) - 1


def fit_eigenbasis(target: Target, points: Point) -> tuple[Basis, Tensor] | None:
    """The basis and the scales, on the host, from `points` `[n, d]`; None if the model's own axes will do."""
    position, size = points.position, points.position.shape[1]
    if not 3 <= size <= _LARGEST or not len(scales := _scales(target, points)):
        return None
    block = torch.ones_like(position[0]).index_fill(0, scales, 0).nonzero().flatten()
    centre, widths = position.mean(0), _NUDGE / points.gradient.abs().median(0).values
    coupling = _coupling(target, centre, widths, block).median()
    if not (coupling > _COUPLED or (size <= SMALL and coupling * size > 1 / 2)):
        return None
    move = torch.zeros_like(centre).index_copy(0, scales[:1], position[:, scales[:1]].std(0))
    low, high = (_precision(target, centre + sign * move, widths, block, block) for sign in (-1, 1))
    if (basis := _shared_axes(high + low, high - low, block.cpu(), *on_host((centre, widths)))) is None:
        return None
    if coupling <= _COUPLED:
        # Weak links are worth undoing only exactly, since mixing coordinates hides their own skews and necks.
        near = placed(basis, position)
        rotated = partial(pull_back, near.forward, target)
        if (
            not _coupling(rotated, near.inverse(position[-1])[0], torch.ones_like(widths), block).max()
            < _NONE
        ):
            return None
    return basis, scales.cpu()


def _shared_axes(
    total: Tensor, change: Tensor, block: Tensor, centre: Tensor, widths: Tensor
) -> Basis | None:
    """The generalised eigenvectors of two precisions over the `block`, if `total` is that of a mode."""
    factor, failed = torch.linalg.cholesky_ex((total + total.T) / 2)
    if failed or not (factor.isfinite().all() and change.isfinite().all()):
        return None
    half = torch.linalg.solve_triangular(factor, change + change.T, upper=False)
    rotation = torch.linalg.eigh(torch.linalg.solve_triangular(factor, half.T, upper=False)).eigenvectors
    vectors, duals = widths.diag(), widths.reciprocal().diag()
    vectors[block[:, None], block] = (
        torch.linalg.solve_triangular(factor.T, rotation, upper=True).T * widths[block]
    )
    duals[block[:, None], block] = factor @ rotation / widths[block, None]
    return Basis(centre, vectors, duals, widths.log().sum() - factor.diagonal().log().sum())
