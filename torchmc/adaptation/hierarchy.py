"""Learns a flow's variable order from draws and scores, by peeling a hierarchy from its leaves up.

A leaf is a coordinate whose score a few others explain well, and not by a linear map alone. Making the
leaves latent leaves their parents with marginal scores, in which the next leaves are found.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchmc.adaptation import conditionals
from torchmc.adaptation.conditionals import PARENTS, Conditionals, Merits
from torchmc.trees import each, placed
from torchmc_flows import IAF, Basis, Composed, Layer, Linear, Point, Warp, to_latent

_MOST_CANDIDATES = 256
_MOST_ROUNDS = 7
_ITERATIONS = 5
_POLISH = 15
# Rises in log loss.
_CURVED = 0.15
_STRONG = 0.7


class Level(NamedTuple):
    children: Tensor
    fit: Conditionals


class Hierarchy(NamedTuple):
    """Levels from the leaves up, over coordinates standardised by `units`; all in float64 on the host.

    Under a `Basis` there is one level, whose children all have the same parents.
    """

    units: Linear | Basis
    levels: tuple[Level, ...]


def layer_widths(dimension: int) -> list[int]:
    """How many leading coordinates each layer spans, leaves first. Fixed widths keep the graphs few."""
    widths = [dimension, max(64, dimension // 2), max(32, dimension // 16), 16]
    return [min(width, dimension - 1 - height) for height, width in enumerate(widths[: dimension - 1])]


def _slots(dimension: int) -> int:
    return min(PARENTS, dimension - 1)


def _as_layer(level: Level, places: Tensor, width: int) -> Layer:
    layer = Layer.identity(level.fit.parents.shape[1], width, level.fit.weights)
    layer.parents[:, places[level.children]] = places[level.fit.parents].T
    layer.weights[..., places[level.children]] = level.fit.weights.permute(2, 1, 0)
    return layer


def _peel(point: Point, level: Level) -> Point:
    """The points with one level's children made latent."""
    size = point.position.shape[1]
    return to_latent(_as_layer(level, torch.arange(size, device="cpu"), size), point)


def _by_coordinate(point: Point) -> tuple[Tensor, Tensor]:
    return point.position.T.contiguous(), point.gradient.T.contiguous()


def _shortlist(position: Tensor, gradient: Tensor, active: Tensor) -> Tensor:
    """Candidate parents. One shared by many children shows in any sample of them, at linear cost."""
    if len(active) <= _MOST_CANDIDATES:
        return active
    sample = active[:: len(active) // _MOST_CANDIDATES]
    own, force = position[sample], gradient[sample]
    fit = conditionals.unconditional(own, force, 0)
    shares = conditionals.promise(own, force, fit, own[:, None][:, :0], position[active])
    shares = shares.masked_fill(sample[:, None] == active, 0)
    return active[shares.square().sum(0).topk(_MOST_CANDIDATES).indices]


def _explain(
    position: Tensor,
    gradient: Tensor,
    children: Tensor,
    candidates: Tensor,
    into: tuple[Conditionals, Merits],
) -> None:
    fit = conditionals.choose_parents(
        position, gradient, children, candidates, _slots(len(position)), _ITERATIONS
    )
    merits = conditionals.merits(position, gradient, children, fit)
    each(lambda whole, part: whole.index_copy_(0, children, part), into, (fit, merits))


def _leaves(fit: Conditionals, merits: Merits, eligible: Tensor) -> Tensor:
    """Marks the best explained of the curved coordinates. The others may improve once these are gone."""
    curved = eligible & (merits.curvature > _CURVED)
    if not curved.any():
        return curved
    leaves = curved & (merits.loss <= 0.05 + 4 * merits.loss[curved].quantile(0.25))
    # Of two that lean on each other, the better explained is the child.
    strong = (merits.parents > _STRONG) & curved[:, None]
    upward = merits.loss[fit.parents] > merits.loss[:, None]
    leaves[fit.parents[strong & upward]] = False
    # Every set of leaves must leave a parent standing.
    leaves[fit.parents[merits.loss.where(leaves, torch.inf).argmin(), 0]] = False
    return leaves & ~(strong & leaves[fit.parents]).any(1)


def _units(position: Tensor) -> Linear:
    centre = position.median(0).values
    spread = (position - centre).abs().median(0).values * 1.5
    return Linear.diagonal(centre, torch.where(spread > 0, spread, 1))


def rotated_hierarchy(points: Point, basis: Basis, scales: Tensor) -> Hierarchy:
    """Along the axes of `basis`, the `scales` are the parents of every other coordinate."""
    point = to_latent(basis, points)
    units, size = _units(point.position), point.position.shape[1]
    position, gradient = _by_coordinate(to_latent(units, point))
    children = torch.ones(size, device="cpu").index_fill(0, scales, 0).nonzero().flatten()
    fit = conditionals.unconditional(position[children], gradient[children], _slots(size))
    fit.parents[:, : len(scales)], fit.used[:, : len(scales)] = scales, True
    fit = conditionals.refine(position, gradient, children, fit, _POLISH)
    return Hierarchy(basis.over(units), (Level(children, fit),))


def learn_hierarchy(points: Point) -> Hierarchy:
    """Find the levels and their weights from model-space points `[n, d]`."""
    units = _units(points.position)
    point, centre, size = to_latent(units, points), units.shift, len(units.shift)
    fit = conditionals.unconditional(*_by_coordinate(point), _slots(size))
    merits = Merits(
        torch.zeros_like(centre), torch.zeros_like(fit.weights[:, 0, 1:]), torch.zeros_like(centre)
    )
    height = torch.zeros(size, dtype=torch.long, device="cpu")
    active = stale = torch.ones(size, dtype=torch.bool, device="cpu")
    widths = layer_widths(size)
    for _ in range(_MOST_ROUNDS):
        position, gradient = _by_coordinate(point)
        if active.sum() < 2:
            break
        if stale.any():
            candidates = _shortlist(position, gradient, active.nonzero().flatten())
            _explain(position, gradient, stale.nonzero().flatten(), candidates, (fit, merits))
        leaves = _leaves(fit, merits, active & (height < len(widths)))
        if not leaves.any():
            break
        # A weak link to a sibling would add a level for little, so parents must be of real use.
        influence = torch.zeros_like(centre).index_add(
            0, fit.parents[leaves].flatten(), merits.parents[leaves].flatten()
        )
        hubs = active & ~leaves & (influence >= min(_STRONG, float((influence * ~leaves).max()) / 2))
        if not hubs.any():
            break
        if (strays := leaves & (fit.used & ~hubs[fit.parents]).any(1)).any():
            _explain(position, gradient, strays.nonzero().flatten(), hubs.nonzero().flatten(), (fit, merits))
        children = leaves.nonzero().flatten()
        found = conditionals.refine(position, gradient, children, each(lambda t: t[leaves], fit), _POLISH)  # noqa: B023
        fit.weights[children] = found.weights
        point, active = _peel(point, Level(children, found)), active & ~leaves
        parents = found.parents[found.used]
        above = (height[children, None] + 1).expand_as(found.used)[found.used]
        height.scatter_reduce_(0, parents, above, "amax")
        stale = active & (fit.used & ~active[fit.parents]).any(1)
        stale[parents] = True
    return Hierarchy(units, _levels(fit, merits.curvature, height.masked_fill(active, -1), widths))


def _levels(fit: Conditionals, worth: Tensor, height: Tensor, widths: list[int]) -> tuple[Level, ...]:
    """Group children by height. Where a layer is too narrow for all, the most curved stay."""
    levels, placed = [], 0
    for number in range(int(height.max()), -1, -1):
        children = (height == number).nonzero().flatten()
        children = children[worth[children].argsort(descending=True)[: widths[number] - placed]]
        levels.append(Level(children, Conditionals(*(t[children] for t in fit))))
        placed += len(children)
    return tuple(reversed(levels))


def refit_hierarchy(hierarchy: Hierarchy, points: Point) -> Hierarchy:
    """The same parents, with weights fitted to other points."""
    point, levels = to_latent(hierarchy.units, points), list[Level]()
    for children, fit in hierarchy.levels:
        point = _peel(point, levels[-1]) if levels else point
        levels.append(Level(children, conditionals.refine(*_by_coordinate(point), children, fit, _POLISH)))
    return hierarchy._replace(levels=tuple(levels))


def build_flow(hierarchy: Hierarchy, points: Point, like: Tensor) -> Composed:
    """The hierarchy as an IAF, after a warp fitted to what it leaves of `points`."""
    size = len(hierarchy.units.shift)
    height = torch.full((size,), -1, device="cpu")
    for number, level in enumerate(hierarchy.levels):
        height[level.children] = number
    places = height.argsort(descending=True, stable=True).argsort()
    widths = layer_widths(size)
    layers = [_as_layer(level, places, width) for level, width in zip(hierarchy.levels, widths, strict=False)]
    layers += [Layer.identity(_slots(size), width, points.position) for width in widths[len(layers) : 1]]
    if isinstance(hierarchy.units, Basis):
        layers = [layers[0]._replace(parents=layers[0].parents[:, :1].clone())]
    iaf = IAF(tuple(reversed(layers)), places, hierarchy.units)
    warp: Warp = conditionals.fit_warp(*_by_coordinate(to_latent(iaf, points)), _POLISH)
    return placed(Composed(warp, iaf), like)


def padded(iaf: IAF) -> IAF:
    """The same map with identity layers up to the greatest depth, so that one graph serves any hierarchy."""
    if isinstance(iaf.units, Basis):
        return iaf
    size = len(iaf.places)
    extra = [
        Layer.identity(_slots(size), width, iaf.units.shift)
        for width in layer_widths(size)[len(iaf.layers) :]
    ]
    return iaf._replace(layers=(*reversed(extra), *iaf.layers))


def busiest_parents(hierarchy: Hierarchy, most: int) -> Tensor:
    """The coordinates that most change their children's scales."""
    pull = torch.zeros_like(hierarchy.units.shift)
    for _, fit in hierarchy.levels:
        pull.index_add_(0, fit.parents.flatten(), fit.weights[:, 0, 1:].square().flatten())
    return pull.topk(min(most, len(pull))).indices
