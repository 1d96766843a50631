"""Fits the tail maps to points `[n, d]`, given their degrees of freedom; all in float64 on the host."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchmc.adaptation.fisher import columns_for, fit_linear
from torchmc.adaptation.least_squares import Problems, solve
from torchmc.trees import each
from torchmc_flows import Composed, Linear, Point, Radial, Tails

_BULK_WEIGHT = 0.4  # Times 1 / n, Tukey's weight that suits the bulk of a Student-t.
_LIGHT_WEIGHT = 1e-3
_ITERATIONS = 12
_EFFECTIVE_POINTS = 200
_REWEIGHTINGS = 6
_KNOTS = 12
_KNOT_RADII = -2.1, 5.6  # From the root of the dimension.
_RAMP_WIDTH = 0.35


def _centre_and_scale(position: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    centre = position.median(0).values
    ratio = (position - centre).abs().median(0).values / gradient.abs().median(0).values
    return centre, ratio.sqrt().nan_to_num(1, 1).clamp_min(1e-30)


def fit_coordinates(points: Point, freedom: Tensor) -> Tails:
    """`freedom` `[2, d]` is that of each left and right tail, and infinite for a light one."""
    heavy = freedom.isfinite().any(0)
    position, gradient = points.position[:, heavy], points.gradient[:, heavy]
    centre, scale = _centre_and_scale(position, gradient)

    def as_map(heads: Sequence[Tensor]) -> Tails:
        return Tails(heads[0], *(head.exp() for head in heads[1:]))

    weights = (_BULK_WEIGHT / freedom[:, heavy]).clamp_min(_LIGHT_WEIGHT)
    start = torch.cat([torch.zeros_like(weights), weights.log()]).T[..., None].contiguous()
    problems = Problems(
        lambda heads, x, g: as_map(heads).residual(x, g),
        ((position - centre) / scale).T.contiguous(),
        (gradient * scale).T.contiguous(),
        position.new_ones(()).expand(len(Tails._fields), len(centre), 1, len(position)),
        start,
        position.new_tensor([[3.0], [3.0], [0.2], [0.2]]) ** -2 / _EFFECTIVE_POINTS,
    )
    fit = as_map(solve(problems, start, _ITERATIONS)[0].squeeze(-1).unbind(1))
    fit, zero = (
        fit._replace(shift=centre + scale * fit.shift, scale=scale * fit.scale),
        torch.zeros_like(freedom[0]),
    )
    return each(lambda rest, part: rest.masked_scatter(heavy, part), Tails(zero, zero + 1, zero, zero), fit)


def _student_radii(radii: Tensor, size: int, freedom: float) -> Tensor:
    """The log radii of a Student-t at the quantiles where a normal has these `radii`, by quadrature."""
    grid = torch.linspace(-10, 20 + 30 / freedom, 8000, dtype=radii.dtype, device=radii.device)
    log_mass = size * grid - (size + freedom) / 2 * torch.logaddexp(
        2 * grid, grid.new_tensor(math.log(freedom))
    )
    log_odds = log_mass.logcumsumexp(0) - log_mass.flip(0).logcumsumexp(0).flip(0)
    half = radii.new_tensor(size / 2), radii.square() / 2
    wanted = torch.special.gammainc(*half).log() - torch.special.gammaincc(*half).log()
    return torch.from_numpy(np.interp(wanted.numpy(), log_odds.numpy(), grid.numpy()))


def student_radial(members: Tensor, freedom: float) -> Radial:
    """The map that takes a standard normal near to a standard Student-t, over the marked coordinates."""
    size = int(members.sum())
    low, high = (max(0.3, size**0.5 + offset) for offset in _KNOT_RADII)
    radii = torch.linspace(low, high, _KNOTS + 2, dtype=torch.float64, device="cpu")
    squares, heights = radii.square(), _student_radii(radii, size, freedom) - radii.log()
    slopes = (heights.diff() / squares.diff()).clamp_min(0).cummax(0).values
    widths = _RAMP_WIDTH * (squares[2:] - squares[:-2]) / 2
    radial = Radial(members.double(), heights.new_zeros(()), slopes[0], squares[1:-1], widths, slopes.diff())
    middle = int((squares - size).abs().argmin())
    return radial._replace(offset=heights[middle] - radial.profile(squares[middle, None])[0][0])


def fit_radial(points: Point, members: Tensor, freedom: float) -> Composed:
    """A radial map, then the centre and scale matrix of a Student-t over the marked coordinates.

    Divided by `(n + k) / (n + r^2)`, a Student-t's scores are those of a normal, which a linear fit recovers.
    """
    position, gradient = points.position[:, members], points.gradient[:, members]
    size = position.shape[1]
    linear = Linear.diagonal(*_centre_and_scale(position, gradient), columns_for(size))
    for _ in range(_REWEIGHTINGS):
        squares = linear.inverse(position)[0].square().sum(1)
        # The virial is (n + k) r^2 / (n + r^2), which tells the overall scale where it has not levelled off.
        share = (-((position - linear.shift) * gradient).sum(1) / (freedom + size)).clamp(1e-9, 1 - 1e-9)
        factor = (
            (squares * (1 - share) / (freedom * share))[share <= share.median()].median().clamp(1e-4, 1e4)
        )
        linear = Linear.of(linear.shift, linear.scale * factor.sqrt(), linear.basis, linear.stretch)
        pull = (freedom + size) / (freedom + squares / factor)
        normal = Point(position[:, None], points.log_density[:, None], (gradient / pull[:, None])[:, None])
        before, linear = linear, fit_linear(normal, pull, linear)
        if (linear.log_det - before.log_det).abs() < 1e-3 and (factor - 1).abs() < 1e-3:
            break
    zero, basis = (
        torch.zeros_like(points.position[0]),
        linear.basis.new_zeros(len(members), len(linear.stretch)),
    )
    basis[members] = linear.basis
    shift, scale = (
        zero.masked_scatter(members, linear.shift),
        (zero + 1).masked_scatter(members, linear.scale),
    )
    return Composed(student_radial(members, freedom), Linear.of(shift, scale, basis, linear.stretch))
