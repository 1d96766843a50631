"""Fits a map to the mass around one mode."""

import math

import torch
from torch import Tensor

from torchmc.adaptation.fisher import columns_for, fit_linear
from torchmc.adaptation.heavy_tails import fit_tails
from torchmc.adaptation.variational import divergence
from torchmc.execution.engine import Engine
from torchmc.kernels import GHMC
from torchmc.model.starts import is_finite
from torchmc.progress import Progress
from torchmc.smc.atlas import Atlas
from torchmc.trees import each
from torchmc.warmup.explore import explore
from torchmc.warmup.plan import warm_up
from torchmc.warmup.window import Allowance
from torchmc_flows import Bijection, Linear, Point

_FIRST_WIDTH = 0.1
_SHRINKINGS, _PEAK_DROP = 8, 0.1
_ROUNDS = 6
_FEWEST_DRAWS = 128
_LEAST_INSIDE = 0.06
_EXACT = 1e-4
_WARMUP_TICKS = 700


def draws_of(engine: Engine, geometry: Bijection, count: int, like: Tensor) -> Point:
    return engine.evaluate(geometry.forward(engine.normal(count, like.shape[-1], like=like))[0], 1)


def _within_peak(engine: Engine, peak: Point, scale: Tensor) -> Tensor:
    """`scale`, shrunk until draws stay well inside the mode. A climb from the top learns no width."""
    for _ in range(_SHRINKINGS):
        drawn = draws_of(engine, Linear.diagonal(peak.position, scale), 16, scale)
        drop = (peak.log_density - drawn.log_density).abs()
        if drop.isfinite().any() and drop[drop.isfinite()].median() < _PEAK_DROP * len(scale):
            break
        scale = scale / 5
    return scale


def _typical_log_ratio(engine: Engine, geometry: Bijection, like: Tensor) -> float:
    """The evidence lower bound, by a median. The better of two maps has the higher."""
    drawn = draws_of(engine, geometry, _FEWEST_DRAWS, like)
    return float(Atlas((geometry,), like.new_zeros(1)).log_ratio(drawn).median())


def fit_mode(engine: Engine, peak: Point, scale: Tensor) -> Bijection:
    """Match scores at the map's own draws. The first are so near `peak` that they give Laplace's fit."""
    mode, fits = peak.position, []
    scale = _within_peak(engine, peak, _FIRST_WIDTH * scale)
    linear = sound = Linear.diagonal(mode, scale, columns_for(len(mode)))
    for number in range(_ROUNDS):
        drawn = draws_of(engine, linear, min(max(_FEWEST_DRAWS, 6 * len(mode)), 1536), mode)
        finite = is_finite(drawn)
        points = each(lambda t: t[finite][:, None], drawn)  # noqa: B023
        if finite.sum() < _LEAST_INSIDE * len(finite):  # A slope has led the fit over an edge.
            linear = sound
            break
        misfit = divergence(linear, points).mean()
        # A heavy tail far away may be another mode's, so the tail map must beat the finished linear one.
        if number == 1 and misfit > _EXACT and (heavy := fit_tails(engine, points, linear)):
            fits.append(heavy.fitted.geometry)
        weights = torch.ones(len(points.position), dtype=torch.float64, device="cpu")
        sound, linear = linear, fit_linear(points, weights, linear)
        if misfit < _EXACT:
            break
    return max([*fits, linear], key=lambda fit: _typical_log_ratio(engine, fit, mode)) if fits else linear


def fit_by_warmup(engine: Engine, starts: Point, progress: Progress) -> Bijection:
    """The map that `sample` would fit around these chains, for mass that lies far from any mode."""
    allowance = Allowance(progress, _WARMUP_TICKS)
    explored = explore(engine, starts, allowance)
    return warm_up(engine, explored, GHMC(), "auto", allowance, math.inf).chains.geometry
