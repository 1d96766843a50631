"""The linear map that minimises the Fisher divergence to a standard normal.

For centred covariances `Cx` of positions and `Cg` of scores, its covariance `S` solves `S Cg S = Cx`.
That recovers a normal target exactly, from any `d + 1` points in general position.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc.kernels import select
from torchmc.trees import each, on_host, placed
from torchmc_flows import Linear, PerObservation, Point

_DENSE_LIMIT = 256
_LOW_RANK = 32
_POWER_ITERATIONS = 2
_RIDGE = 1e-9
# With this many points a dimension, a dense fit cannot overfit enough to matter.
_AMPLE_POINTS = 24
_ENOUGH_POINTS = 4
_LARGEST_GROWTH = 1e3
_LARGEST_SCALE = 1e12
_OUTLIER = 5.0
_FURTHEST_SHIFT = 3.0
_LEAST_GAIN = 0.01
_SELF_CENTRING = 0.95


def columns_for(dimension: int) -> int:
    return dimension if dimension <= _DENSE_LIMIT else _LOW_RANK


def donors(marked: Tensor) -> Tensor:
    """For each chain its own index, or if it is marked, that of an unmarked one."""
    own = torch.arange(len(marked), device=marked.device)
    others = own[~marked]
    return torch.where(marked, others[own % len(others)], own)


class Evidence:
    """Recent positions and scores, `[time, chain, d]`, whose weights fall smoothly to zero with age.

    The older half of the time has no weight, since the huge scores of a distant start would otherwise
    outlast any discount.
    """

    def __init__(self) -> None:
        self.batches: list[tuple[Tensor, Point]] = []
        self.now = 0

    def add(self, points: Point, ticks: int) -> None:
        count = len(points.position)
        times = self.now + torch.arange(1, count + 1, dtype=torch.float64, device="cpu") * (ticks / count)
        self.now += ticks
        self.batches = [batch for batch in self.batches if batch[0][-1] > self.now / 2] + [(times, points)]

    def forget(self, chains: Tensor) -> None:
        """Drop the history of the marked chains, putting that of others in its place."""
        source = donors(chains)
        self.batches = [(times, each(lambda t: t[:, source], points)) for times, points in self.batches]

    def recent(self, most: int) -> tuple[Point, Tensor]:
        """At most `most` time slices, with their weights."""
        weights = torch.cat([times for times, _ in self.batches]) - self.now / 2
        slices = [
            row for _, points in self.batches for row in zip(*(t.unbind() for t in points), strict=True)
        ]
        alive = int((weights > 0).sum())
        chosen = range(len(slices) - 1, len(slices) - 1 - alive, -((alive + most - 1) // most))
        return Point(*map(torch.stack, zip(*(slices[i] for i in chosen), strict=True))), weights[list(chosen)]


class _Sample(NamedTuple):
    """Centred rows `[n, d]`, times the roots of their weights: their Gram matrices are covariances."""

    position: Tensor
    gradient: Tensor


def _typical(gradient: Tensor, previous: Linear) -> Tensor:
    """Weights that stop a few points with huge scores from deciding the fit."""
    size = (gradient * previous.scale).square().sum(-1)
    return (_OUTLIER * size.median(0).values / size).nan_to_num(1).clamp(1e-30, 1)


def _misfit_span(sample: _Sample, count: int) -> Tensor:
    """Orthonormal columns `[d, count]` for the directions that hold most of the Fisher divergence.

    Positions and scores each vary in every direction, but their sum varies only where `S` is not the
    identity. Far fewer points than dimensions therefore find those directions.
    """
    residual = sample.position + sample.gradient
    mixtures = residual @ residual[:: len(residual) // count][:count].T
    for _ in range(_POWER_ITERATIONS):
        mixtures = residual @ (residual.T @ torch.linalg.qr(mixtures).Q)
    return torch.linalg.qr(residual.T @ torch.linalg.qr(mixtures).Q).Q


def _directions(sample: _Sample) -> tuple[Tensor, Tensor]:
    """The eigenvectors and eigenvalues of `S`, those furthest from one first."""
    position, gradient = sample
    (count, size), span = position.shape, None
    if size > _DENSE_LIMIT or 2 * count < size:
        span = _misfit_span(sample, min(columns_for(size), count // 2))
        position, gradient = position @ span, gradient @ span
    ridge = _RIDGE * torch.eye(position.shape[1], dtype=position.dtype, device="cpu")
    factor = torch.linalg.cholesky(gradient.T @ gradient + ridge * (1 + gradient.square().mean(1).sum()))
    middle = factor.T @ (position.T @ position + ridge * (1 + position.square().mean(1).sum())) @ factor
    values, vectors = torch.linalg.eigh(middle)
    root = torch.linalg.solve_triangular(factor.T, vectors * values.clamp_min(1e-30) ** 0.25, upper=True)
    variances, basis = torch.linalg.eigh(root @ root.T)
    variances = variances.clamp(1e-12, 1e12)
    order = variances.log().abs().argsort(descending=True)
    return basis[:, order] if span is None else span @ basis[:, order], variances[order]


def _supported_rank(sample: _Sample, chains: int) -> int:
    """How many directions, fitted on half of the chains, lower the divergence on the other half."""
    size = sample.position.shape[1]
    if len(sample.position) >= _AMPLE_POINTS * size and size <= _DENSE_LIMIT:
        return size
    rows = each(lambda t: t.view(-1, chains, size).transpose(0, 1).flatten(0, 1), sample)
    half = len(rows.position) // 2
    basis, variances = _directions(each(lambda t: t[:half], rows))
    spread, force = ((t[half:] @ basis).square().sum(0) for t in rows)
    gains = (force * (1 - variances) + spread * (1 - 1 / variances)).cumsum(0)
    rank = int(gains.argmax()) + 1 if gains.max() > _LEAST_GAIN else 0
    return columns_for(size) if rank > len(gains) * 0.8 else rank


def _diagonal(sample: _Sample, drift: Tensor, previous: Linear) -> Tensor:
    """The fourth root of the variance ratio, kept finite where the scores or the positions do not vary."""
    position, gradient = sample.position / previous.scale, sample.gradient * previous.scale
    if len(previous.stretch) < len(previous.scale) and previous.rank:
        # A dominant direction inflates each coordinate's variance, by an amount that is not of low rank.
        position = previous.stretched(position, 1 / previous.stretch)
        gradient = previous.stretched(gradient, previous.stretch)
    # On a long slope the scores hardly vary, which says little about the scale.
    gradient_variance = gradient.square().sum(0) + 1e-4 * (drift * previous.scale).square()
    growth = ((position.square().sum(0) / gradient_variance) ** 0.25).clamp_max(_LARGEST_GROWTH)
    return (previous.scale * torch.where(growth > 0, growth, 1)).clamp_max(_LARGEST_SCALE)


def _fit(
    points: _Sample,
    discount: Tensor,
    before: Linear,
    rank_of: Callable[[_Sample], int],
    apart: bool,
    walled: bool,
) -> Linear:
    """The fit to `points` `[time, chain, d]`. Only `rank_of` may branch on values, so `vmap` can batch it."""
    shape = points.position.shape
    position, gradient = (t.flatten(0, 1) for t in points)
    weights = discount.repeat_interleave(shape[1]) * _typical(gradient, before)
    weights = weights / weights.sum()
    centre, drift = weights @ position, weights @ gradient
    root = weights.sqrt()[:, None]
    position, gradient = position - centre, gradient - drift
    if apart:
        shares = weights.view(*shape[:2], 1)
        for rows in position.view(shape), gradient.view(shape):
            rows -= _SELF_CENTRING * (shares * rows).sum(0) / shares.sum(0)
    position, gradient = position.mul_(root), gradient.mul_(root)
    if walled:
        pressed = drift.square() > gradient.square().sum(0)
        gradient = torch.where(pressed, -position / position.square().sum(0).clamp_min(1e-300), gradient)
        drift = torch.where(pressed, 0, drift)
    scale = _diagonal(_Sample(position, gradient), drift, before)
    sample = _Sample(position.div_(scale).nan_to_num_(0, 0, 0), gradient.mul_(scale).nan_to_num_(0, 0, 0))

    basis, stretch = torch.zeros_like(before.basis), torch.ones_like(before.stretch)
    if len(position) >= 4 and (rank := rank_of(sample)):
        directions, variances = _directions(sample)
        rank = min(rank, len(variances), len(stretch))
        basis[:, :rank], stretch[:rank] = directions[:, :rank], variances[:rank].sqrt()
    drift = drift * scale
    newton = drift + basis @ ((stretch.square() - 1) * (drift @ basis))
    # Far from the posterior the Newton step is a wild guess, and the chains must stay near the origin.
    shift = centre + scale * newton / (drift @ newton / len(scale)).sqrt().div(_FURTHEST_SHIFT).clamp_min(1)
    return Linear.of(shift, scale, basis, stretch)


def fit_linear(
    points: Point, discount: Tensor, previous: Linear, apart: bool = False, walled: bool = False
) -> Linear:
    """Fit points `[time, chain, d]` with weights `[time]`; on failure keep the `previous` map.

    Chains that may still be far `apart` are mostly centred on themselves, since the distances between
    them say more about their starts than about the posterior. In a `walled` posterior, a coordinate
    pressed against the edge of the support has scores that miss the edge, so its variance is used.
    """
    like = points.position
    sample, before = on_host((_Sample(like, points.gradient), previous))
    try:
        fitted = _fit(sample, discount, before, lambda s: _supported_rank(s, like.shape[1]), apart, walled)
    except torch.linalg.LinAlgError:
        return previous
    fitted = placed(fitted, like)
    return fitted if fitted.log_det.isfinite() and fitted.shift.isfinite().all() else previous


def fit_each(points: Point, discount: Tensor, previous: PerObservation, apart: bool) -> PerObservation:
    """As `fit_linear`, with a dense map for each observation from its own chains alone."""
    like, (count, size) = points.position, previous.maps.shift.shape
    sample, before = on_host((_Sample(like, points.gradient), previous.maps))
    sample = each(lambda t: t.unflatten(1, (-1, count)).movedim(2, 0).contiguous(), sample)
    rank = size if like[..., 0].numel() >= _ENOUGH_POINTS * size * count else 0
    try:
        fitted = torch.vmap(lambda s, old: _fit(s, discount, old, lambda _: rank, apart, False))(
            sample, before
        )
    except torch.linalg.LinAlgError:
        return previous
    fitted = placed(fitted, like)
    return PerObservation(
        select(fitted.log_det.isfinite() & fitted.shift.isfinite().all(1), fitted, previous.maps)
    )
