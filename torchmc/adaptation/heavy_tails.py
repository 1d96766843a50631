"""Finds polynomial tails by probing far beyond the chains, and picks the map that undoes them."""

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmc.adaptation.tail_maps import fit_coordinates, fit_radial
from torchmc.adaptation.variational import FittedFlow, divergence, whiten
from torchmc.execution.engine import Engine
from torchmc.model.density import warn_of_failure
from torchmc.model.starts import is_finite
from torchmc.trees import each, on_host, placed
from torchmc_flows import Bijection, Composed, Linear, Point, Radial

_DISTANCES = 20.0, 400.0, 2e4, 1e6  # In median deviations.
_AGREEMENT = 0.2
_SUSPECTS = 32
_PROBE_ELEMENTS = 2**22
_FREEDOM = 0.15, 12.0  # Under it no float holds the draws, and over it a linear map will do.
_DRAWS = 256
_ZOOM, _ZOOMS = 5.0, 16
_CLEAR_GAIN = 0.7


class HeavyTails(NamedTuple):
    fitted: FittedFlow
    description: str


def _powers(engine: Engine, centre: Tensor, spread: Tensor, coordinates: Tensor) -> Tensor:
    """`a` `[2, n]` where the density falls as `|x|^-a` to the left and right; infinite where it is faster."""
    offsets = centre.new_tensor([[-1.0], [1.0]]) * centre.new_tensor(_DISTANCES)
    found = []
    for part in coordinates.split(max(1, _PROBE_ELEMENTS // (offsets.numel() * len(centre)))):
        moves, index = offsets[..., None] * spread[part], part.expand(*offsets.shape, -1)[..., None]
        probes = centre.repeat(*moves.shape, 1).scatter_add(-1, index, moves[..., None])
        gradient = engine.evaluate(probes.flatten(0, 2), _SUSPECTS).gradient.reshape(probes.shape)
        found.append(-moves * gradient.gather(-1, index).squeeze(-1))
    slopes = on_host(torch.cat(found, -1)).unbind(1)
    power = torch.full_like(slopes[0], math.inf)
    for near, far in itertools.pairwise(slopes):
        power = torch.where((near / far - 1).abs() < _AGREEMENT, far, power)
    return power.where(power > 1, math.inf)


def _all_powers(engine: Engine, position: Tensor, misfit: Tensor) -> Tensor:
    """Only if one of the worst fitted coordinates has a polynomial tail are the others probed."""
    centre = position.median(0).values
    spread, order = (position - centre).abs().median(0).values, misfit.argsort(descending=True)
    powers = torch.full((2, len(centre)), math.inf, dtype=torch.float64, device="cpu")
    for part in order[:_SUSPECTS], order[_SUSPECTS:]:
        if len(part):
            powers[:, part.cpu()] = _powers(engine, centre, spread, part)
        if not (powers < _FREEDOM[1] + len(centre)).any():
            break
    return powers


def _heavy(freedom: Tensor) -> Tensor:
    return freedom.where((freedom > _FREEDOM[0]) & (freedom < _FREEDOM[1]), math.inf)


def _candidates(points: Point, powers: Tensor) -> dict[str, Bijection]:
    """Along an axis, `n` degrees of freedom show as a power of `n + 1`, or `n + k` if `k` share them."""

    def one_by_one(freedom: Tensor) -> dict[str, Any]:
        if not (count := int(freedom.isfinite().any(0).sum())):
            return {}
        text = f"coordinate-wise over {count}, with {freedom.min():.2g} or more degrees of freedom"
        return {text: fit_coordinates(points, freedom)}

    alone, both = _heavy(powers - 1), powers.mean(0)
    candidates = one_by_one(alone)
    members = both.isfinite() & (both > both.nan_to_num(0, 0).max() - 0.5)
    if members.sum() > 1 and (freedom := _heavy(both[members].median() - members.sum())).isfinite():
        text = f"radial over {int(members.sum())} coordinates, with {freedom:.2g} degrees of freedom"
        joint: Bijection = fit_radial(points, members, float(freedom))
        for more, rest in one_by_one(alone.where(~members, math.inf)).items():
            text, joint = f"{text}, and {more}", Composed(joint, rest)
        candidates[text] = joint
    return candidates


def _drawn_in(engine: Engine, points: Point, powers: Tensor) -> Point:
    """Chains may still be far out in a tail, where the score `-power / (x - mode)` shows the way in."""
    power = placed(powers.mean(0), points.position)
    for _ in range(_ZOOMS):
        pointed = points.position + power / points.gradient
        mode = pointed.median(0).values
        blur, distance = ((t - mode).abs().median(0).values for t in (pointed, points.position))
        if not (far := blur < distance / _ZOOM).any():
            break
        position = points.position[:: math.ceil(len(pointed) / _DRAWS)]
        nearer = mode + (distance / _ZOOM) * engine.normal(*position.shape, like=position)
        drawn = engine.evaluate(torch.where(far, nearer, position), _SUSPECTS)
        if not is_finite(drawn).all():
            break
        points = drawn
    return points


def _completed(tails: Any, points: Point) -> FittedFlow:
    """`tails` over a linear map. A radial map of every coordinate has brought its own."""
    fitted = whiten(tails, each(lambda t: t[:, None], points))._replace(tails=tails)
    if isinstance(tails, Composed) and isinstance(tails.inner, Radial) and tails.inner.members.all():
        origin = torch.zeros_like(fitted.linear.shift)
        return fitted._replace(linear=Linear.diagonal(origin, origin + 1, len(fitted.linear.stretch)))
    return fitted


def _with_own_draws(engine: Engine, points: Point, fits: list[FittedFlow]) -> Point:
    """The fits reach further into the tails than chains under a linear map do."""
    like = points.position
    draws = torch.cat(
        [fit.geometry.forward(engine.normal(_DRAWS, like.shape[1], like=like))[0] for fit in fits]
    )
    drawn = engine.evaluate(draws, _SUSPECTS)
    finite = is_finite(drawn)
    return each(lambda old, new: torch.cat([old, new[finite]]), points, drawn)


def fit_tails(engine: Engine, points: Point, present: Bijection) -> HeavyTails | None:
    """A tail map for model-space `points` `[time, chain, d]`, if one does better than the `present` map."""
    pool = each(lambda t: t.transpose(0, 1).flatten(0, 1), points)
    misfit = divergence(present, pool)
    try:
        powers = _all_powers(engine, pool.position, misfit)
    except Exception as cause:  # A density need not be computable this far from its mass.
        warn_of_failure("without a tail map, as log_prob far out in a tail", cause)
        return None
    pool = _drawn_in(engine, pool, powers)

    def fits(pool: Point) -> list[HeavyTails]:
        maps = placed(tuple(_candidates(on_host(pool), powers).items()), pool.position)
        return [HeavyTails(_completed(tails, pool), text) for text, tails in maps]

    if not (found := fits(pool)):
        return None
    pool = _with_own_draws(engine, pool, [fit.fitted for fit in found])
    found += fits(pool)
    heavy = powers.isfinite().any(0).to(pool.position.device)
    *losses, now = (
        float(divergence(geometry, pool)[heavy].sum())
        for geometry in (*(fit.fitted.geometry for fit in found), present)
    )
    return found[losses.index(min(losses))] if min(losses) < _CLEAR_GAIN * now else None
