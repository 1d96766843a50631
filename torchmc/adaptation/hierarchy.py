"""Learns a flow's variable order from draws and scores, by peeling a hierarchy from its leaves up.

At each level the coordinates that others depend on are hubs, and the rest are fitted given the hubs.
Taking those out leaves the hubs' marginal scores, on which the next level is found.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchmc.adaptation import conditionals
from torchmc.adaptation.conditionals import PARENTS, Conditionals
from torchmc.trees import each
from torchmc_flows import IAF, Composed, Layer, Linear, Point, to_latent

_MOST_CANDIDATES = 256
_LEAST_INFLUENCE = 0.25


class Level(NamedTuple):
    children: Tensor
    fit: Conditionals


class Hierarchy(NamedTuple):
    """Levels from the leaves up, over coordinates standardised by `units`; all in float64 on the host."""

    units: Linear
    levels: tuple[Level, ...]


def layer_widths(dimension: int) -> list[int]:
    """How many leading coordinates each layer spans, leaves first. Fixed widths keep one compiled graph."""
    widths = [dimension, min(dimension - 1, max(32, dimension // 2)), min(dimension - 2, 16)]
    return [width for width in widths if width > 1]


def _slots(dimension: int) -> int:
    return min(PARENTS, dimension - 1)


def _as_layer(level: Level, places: Tensor, width: int) -> Layer:
    layer = Layer.identity(level.fit.parents.shape[1], width, level.fit.weights)
    # An unused slot reads the first coordinate in the order, which no layer changes.
    layer.parents[:, places[level.children]] = (places[level.fit.parents] * (level.fit.gains > 0)).T
    layer.weights[..., places[level.children]] = level.fit.weights.permute(2, 1, 0)
    return layer


def _peel(point: Point, level: Level) -> Point:
    """The points with one level's children made latent."""
    size = point.position.shape[1]
    return to_latent(_as_layer(level, torch.arange(size), size), point)


def _by_coordinate(point: Point) -> tuple[Tensor, Tensor]:
    return point.position.T.contiguous(), point.gradient.T.contiguous()


def _hubs(position: Tensor, gradient: Tensor, active: Tensor, most: int) -> Tensor:
    """The active coordinates that a less influential one depends on, the most influential first."""
    candidates = active
    if len(active) > _MOST_CANDIDATES:
        # Hubs shared by many children show in any sample of them, which keeps the cost linear.
        sample = active[:: len(active) // _MOST_CANDIDATES]
        own, force = position[sample], gradient[sample]
        fit = conditionals.unconditional(own, force, 0)
        shares = conditionals.promise(own, force, fit, own[:, None][:, :0], position[active])
        shares = shares.masked_fill(sample[:, None] == active, 0)
        candidates = active[shares.square().sum(0).topk(_MOST_CANDIDATES).indices]
    fit = conditionals.choose_parents(position, gradient, active, candidates, min(3, len(active) - 1), 3)
    influence = position.new_zeros(len(position)).index_add(0, fit.parents.flatten(), fit.gains.flatten())
    upward = (fit.gains > 0) & (influence[fit.parents] > influence[active, None])
    hubs = fit.parents[upward].unique()
    hubs = hubs[influence[hubs] > _LEAST_INFLUENCE]
    return hubs[influence[hubs].argsort(descending=True)[:most]]


def learn_hierarchy(points: Point) -> Hierarchy:
    """Find the levels and their weights from model-space points `[n, d]`."""
    size = points.position.shape[1]
    centre = points.position.median(0).values
    spread = (points.position - centre).abs().mean(0) * 1.25
    units = Linear.diagonal(centre, torch.where(spread > 0, spread, 1))
    point, active, levels = to_latent(units, points), torch.arange(size), []
    for most in [*layer_widths(size)[1:], PARENTS]:
        position, gradient = _by_coordinate(point)
        hubs = _hubs(position, gradient, active, most) if len(active) > 1 else active[:0]
        if not len(hubs):
            break
        children = active[~torch.isin(active, hubs)]
        fit = conditionals.choose_parents(position, gradient, children, hubs, _slots(size), 4)
        fit = fit._replace(weights=conditionals.refine(position, gradient, children, fit, 8))
        levels.append(Level(children, fit))
        point, active = _peel(point, levels[-1]), hubs
    return Hierarchy(units, tuple(levels))


def refit_hierarchy(hierarchy: Hierarchy, points: Point) -> Hierarchy:
    """The same parents, with weights fitted to other points."""
    point, levels = to_latent(hierarchy.units, points), []
    for children, fit in hierarchy.levels:
        weights = conditionals.refine(*_by_coordinate(point), children, fit, 8)
        levels.append(Level(children, fit._replace(weights=weights)))
        point = _peel(point, levels[-1])
    return hierarchy._replace(levels=tuple(levels))


def build_flow(hierarchy: Hierarchy, points: Point, like: Tensor) -> Composed:
    """The hierarchy as an IAF, after a warp fitted to what it leaves of `points`."""
    size = len(hierarchy.units.scale)
    height = torch.full((size,), len(hierarchy.levels))
    for number, level in enumerate(hierarchy.levels):
        height[level.children] = number
    places = height.argsort(descending=True, stable=True).argsort()
    layers = [Layer.identity(_slots(size), width, points.position) for width in layer_widths(size)]
    for number, level in enumerate(hierarchy.levels):
        layers[number] = _as_layer(level, places, layer_widths(size)[number])
    iaf = IAF(tuple(reversed(layers)), places, hierarchy.units)
    warp = conditionals.fit_warp(*_by_coordinate(to_latent(iaf, points)), 10)
    flow = Composed(warp, iaf)
    return each(lambda t: t.to(like.device, like.dtype if t.is_floating_point() else t.dtype), flow)
