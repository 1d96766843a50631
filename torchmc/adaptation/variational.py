"""The variational fit of our own flow, which matches scores at the chains' points and at its own draws."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmc.adaptation.eigenbasis import SMALL, fit_eigenbasis
from torchmc.adaptation.fisher import columns_for, fit_linear
from torchmc.adaptation.hierarchy import (
    Hierarchy,
    build_flow,
    busiest_parents,
    learn_hierarchy,
    padded,
    refit_hierarchy,
    rotated_hierarchy,
)
from torchmc.adaptation.least_squares import robust_loss
from torchmc.execution.engine import Engine
from torchmc.trees import each, on_host
from torchmc_flows import Basis, Bijection, Composed, Linear, Point, Target, pull_back, to_latent

_ROUNDS = 3
_DRAWS = 256
# Draws are wider than the flow, so that it is fitted in tails that the chains have yet to visit.
_OVERDISPERSION = 2.5
_WIDENED = 2
_HUBS = 8
_FURTHEST = 6.0
_PROBING = 0.7  # A normal exceeds it a quarter of the time.
_REACH = 2.0
_IMPLAUSIBLE = 20.0
# Fisher divergences of the worst coordinate.
_EXACT = 1e-8
_GOOD = 0.05
_POOR = 0.2
_WELL_ROTATED = 0.4  # Of all coordinates together.
_SPOILED = 3.0
_OVERFITTING = 2.0  # A search for parents flatters the loss on the points that it saw.
_RELEARNED = 64  # Up to this dimension, finding the hierarchy again is cheap.


class FittedFlow(NamedTuple):
    """`flow` over `linear`. A flow of our own is a warp and an IAF, built from `hierarchy`.

    It ends with the map `tails`, if there is one. `loss` is its divergence on the chains' points.
    """

    linear: Linear
    flow: Any
    hierarchy: Hierarchy | None = None
    tails: Any = None
    loss: float = 0.0

    @property
    def geometry(self) -> Bijection:
        return Composed(self.linear, self.flow)

    @property
    def rotated(self) -> bool:
        return self.hierarchy is not None and isinstance(self.hierarchy.units, Basis)

    @property
    def name(self) -> str:
        return "IAF in an eigenbasis" if self.rotated else "IAF"

    def within(self, tails: Bijection | None) -> FittedFlow:
        return self if tails is None else self._replace(flow=Composed(self.flow, tails), tails=tails)


def whiten(flow: Bijection, points: Point, hierarchy: Hierarchy | None = None) -> FittedFlow:
    """`flow` over the linear map fitted to what it leaves of `points` `[time, chain, d]`."""
    latent = to_latent(flow, points)
    origin = torch.zeros_like(latent.position[0, 0])
    identity = Linear.diagonal(origin, origin + 1, columns_for(len(origin)))
    linear = fit_linear(latent, torch.ones(len(latent.position), dtype=torch.float64, device="cpu"), identity)
    return FittedFlow(linear, flow, hierarchy, loss=float(divergence(linear, latent).sum()))


def _plausible_draws(engine: Engine, target: Target, fit: FittedFlow, like: Tensor) -> Point:
    """The flow's own draws with their scores, less those where the posterior has next to no mass."""
    size, iaf, hierarchy = like.shape[-1], fit.flow.outer, fit.hierarchy
    assert hierarchy is not None
    noise = engine.normal(_DRAWS, size, like=like)
    # Each draw is widened in a few coordinates only, or in many dimensions none would be typical. The
    # hubs are widened half of the time, since their tails are where the necks are.
    dice = engine.normal(_DRAWS, size, like=like)
    widened = dice.abs() < _WIDENED / size
    hubs = iaf.places[busiest_parents(hierarchy, _HUBS).to(like.device)]
    widened[:, hubs] = dice[:, hubs] > 0
    latent = torch.where(widened, _OVERDISPERSION * noise, noise).clamp(-_FURTHEST, _FURTHEST)
    warped, warp_log_det = Composed(fit.linear, fit.flow.inner).forward(latent)
    # Poor conditionals in a neck make the warp's tail too light, and a light tail sends no draw deep enough
    # to mend them. Some draws therefore go further than the warp would take them.
    centre = warped[:, hubs].median(0).values
    warped[:, hubs] = centre + (warped[:, hubs] - centre) * torch.where(dice[:, hubs] > _PROBING, _REACH, 1)
    position, log_det = iaf.forward(warped)
    point, log_det = target(position), log_det + warp_log_det
    log_ratio = (point.log_density + log_det + latent.square().sum(-1) / 2).nan_to_num(-torch.inf, -torch.inf)
    kept = (log_ratio > log_ratio.median() - _IMPLAUSIBLE) & point.gradient.isfinite().all(-1)
    return each(lambda t: t[kept], point)


def divergence(geometry: Bijection, points: Point) -> Tensor:
    """Each latent coordinate's Fisher divergence from a standard normal, over model-space points."""
    latent = to_latent(geometry, points)
    return robust_loss((latent.position + latent.gradient).flatten(0, -2).T)


def fit_flow(
    engine: Engine, points: Point, previous: Hierarchy | None, tails: Bijection | None
) -> FittedFlow:
    """Learn an IAF from the chains' model-space `points` `[time, chain, d]`, and extend it by VI.

    The VI minimises the Fisher divergence over the flow's own draws together with the chains'. Unlike
    the evidence lower bound, that has no reason to shrink away from a tail.
    """
    like = points.position
    target: Target = functools.partial(engine.evaluate, chains=like.shape[1])
    if tails is not None:
        points, target = to_latent(tails, points), functools.partial(pull_back, tails.forward, target)
    pool = each(lambda t: t.flatten(0, 1), points)
    data = on_host(pool)

    def built(hierarchy: Hierarchy) -> FittedFlow:
        return whiten(build_flow(hierarchy, data, like), points, hierarchy)

    fits = [built(refit_hierarchy(previous, data))] if previous else []
    if rotation := fit_eigenbasis(target, pool):
        fits.append(built(rotated_hierarchy(data, *rotation)))
    # Levels within levels share no eigenvectors, and are better undone along the model's own axes.
    if not (rotation and (like.shape[-1] > SMALL or fits[-1].loss < _WELL_ROTATED)):
        fits.append(built(learn_hierarchy(data)))
    fit, before = min(fits, key=lambda fit: fit.loss * (1 if fit.rotated else _OVERFITTING)), math.inf
    bearable = _SPOILED * (fit.loss + _WELL_ROTATED)
    for number in range(_ROUNDS):
        drawn = _plausible_draws(engine, target, fit, like)
        if not len(drawn.position):
            break
        worst = float(divergence(fit.geometry, drawn).max())
        if not worst > (_GOOD if number else _EXACT) or (number > 1 and worst > 0.7 * before):
            break
        pool = each(lambda old, new: torch.cat([old[::2], new]), pool, drawn)
        data = on_host(pool)
        assert fit.hierarchy is not None
        extended = built(refit_hierarchy(fit.hierarchy, data))
        if number == 0 and worst > _POOR and like.shape[-1] <= _RELEARNED and not fit.rotated:
            relearned = built(learn_hierarchy(data))
            extended = min(extended, relearned, key=lambda fit: float(divergence(fit.geometry, pool).sum()))
        if not extended.loss < bearable:  # Draws that no conditional can explain have taken the fit over.
            break
        fit, before = extended, worst
    if engine.compile is True:
        fit = fit._replace(flow=fit.flow._replace(outer=padded(fit.flow.outer)))
    return fit.within(tails)
