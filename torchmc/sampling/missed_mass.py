"""Looks for mass that the chains have missed, before their draws are called converged.

Climbs from `init`, from mirror images of the draws and from far outside them give suspects. A suspect counts
only if a Metropolis jump to it would often be accepted, and would land where no draw lies. For a bijection
`S`, the mean of `min(1, p(Sx) |S'(x)| / p(x))` over such landings is a lower bound on the mass there, so a
funnel's peak or a poor map raises no alarm.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc.adaptation.climbing import Summits, climb
from torchmc.adaptation.fisher import columns_for, fit_linear
from torchmc.execution.engine import Engine
from torchmc.model.layout import Layout
from torchmc.model.starts import is_finite
from torchmc.trees import each
from torchmc_flows import Bijection, Linear, Point, Target, pull_back

# In posterior standard deviations. A mode as wide as the known one, at a distance `r`, draws in the points
# beyond `r / 2` on its side.
_SPREADS = 4.0, 8.0, 16.0, 32.0, 100.0, 300.0
_MIRRORED_VARIABLES = 6
_FEWEST_ITERATIONS, _MOST_ITERATIONS = 4, 60
_TICKS_PER_ITERATION = 80
_NEGLIGIBLE = 7.0  # In log mass.
_VALLEY_PLACES = 0.03, 0.15, 0.5, 1.0
_SUSPECTS = 3
_JUMPS, _REFITS = 128, 3
_PEAK_SCALES, _PEAK_PROBES, _INSIDE = [5.0**power for power in range(3, -7, -1)], 3, 0.3
_OUTLYING = 0.002
_LEAST_MASS, _CHANCE_LANDINGS = 0.01, 6.0


def iterations_for(ticks: int) -> int:
    """How long climbs may go on after a run of so many ticks, so that they stay a small share of its time."""
    return min(_MOST_ITERATIONS, _FEWEST_ITERATIONS + ticks // _TICKS_PER_ITERATION)


def starts(engine: Engine, layout: Layout, geometry: Bijection, draw: Tensor) -> Tensor:
    """Latent starts `[start, posterior, d]`, given a model-space `draw` `[posterior, d]`."""
    spans = [variable.span for variable in layout.variables[:_MIRRORED_VARIABLES]]
    signs = draw.new_ones(len(spans) * (len(spans) > 1), 1, draw.shape[1])
    for sign, span in zip(signs, spans, strict=False):
        sign[:, span] = -1
    named = torch.cat([torch.stack([layout.origin.expand_as(draw), 0 * draw, -draw]), signs * draw])
    wide = engine.normal(len(_SPREADS), *draw.shape, like=draw) * draw.new_tensor(_SPREADS)[:, None, None]
    return torch.cat([geometry.inverse(named.flatten(0, 1))[0].view_as(named), 0 * draw[None], wide, -wide])


def _log_ratio(position: Tensor, log_density: Tensor) -> Tensor:
    """Of the latent density to a standard normal, up to a constant."""
    return log_density + position.square().sum(-1) / 2


class Suspects(NamedTuple):
    """Latent summits that the draws do not explain, with the posterior that each belongs to."""

    summits: Summits
    owners: Tensor


def suspects(target_of: Callable[[Tensor], Target], seen: Point, start: Tensor, iterations: int) -> Suspects:
    """Climb from `start`. `seen` holds latent draws `[n, posterior, ...]`.

    `target_of(owners)` is the latent density of rows that belong to those posteriors.
    """
    count, size = start.shape[1:]
    ratios = _log_ratio(*seen[:2])
    level, lowest = ratios.median(0).values, seen.log_density.amin(0)
    # A centre lies about sqrt(d) deviations inside the draws, and any trend in the ratio goes on to there.
    ceiling = level + 1 + (ratios - level).abs().mean(0) * (4 + size**0.5)
    radius = seen.position.square().sum(-1).amax(0)

    # The last column names a row's posterior, since rows drop out as they arrive.
    def target(rows: Tensor) -> Point:
        _, log_density, gradient = target_of(rows[:, -1].long())(rows[:, :-1])
        return Point(rows, log_density, torch.nn.functional.pad(gradient, (0, 1)))

    def explained(point: Point) -> Tensor:
        position, owners = point.position[:, :-1], point.position[:, -1].long()
        inside = position.square().sum(-1) <= radius[owners]
        return inside & (_log_ratio(position, point.log_density) <= ceiling[owners])

    labels = torch.arange(count, device=start.device).to(start).expand(len(start), -1)
    point = target(torch.cat([start.nan_to_num(0, 0, 0), labels[..., None]], -1).flatten(0, 1))
    point = each(lambda t: t[is_finite(point) & ~explained(point)], point)
    unit = torch.nn.functional.pad(start.new_ones(size), (0, 1))
    summits = climb(target, point, unit, iterations, explained)
    height, owners = summits.point.log_density, summits.point.position[:, -1].long()
    # Laplace's estimate of the mass, or for a summit as high as the draws, the benefit of the doubt.
    weighty = height + size * summits.width.log().clamp_min(0) > lowest[owners] - _NEGLIGIBLE
    (rows, height, gradient), width = each(lambda t: t[weighty & ~explained(summits.point)], summits)
    found = Suspects(Summits(Point(rows[:, :-1], height, gradient[:, :-1]), width), rows[:, -1].long())
    if not len(rows):
        return found
    # A climb that was merely cut short has no valley between it and the draws, and lies below their centre.
    inwards = rows * (1 - unit * rows.new_tensor(_VALLEY_PLACES)[:, None, None])
    between = target(inwards.flatten(0, 1)).log_density.view(-1, len(rows))
    peak = (height > ceiling[found.owners]) & (height > between.amax(0) - 1)
    return each(lambda t: t[peak | ~(between >= height).all(0)], found)


class Missed(NamedTuple):
    """At least `share` of the mass lies around the model-space `position`, where there are no draws."""

    share: float
    position: Tensor


class _Jumps:
    """Jumps from model-space `draws`, which hold positions and log densities."""

    def __init__(self, evaluate: Target, geometry: Bijection, draws: tuple[Tensor, Tensor]) -> None:
        self._evaluate, self._geometry, (self._position, self._height) = evaluate, geometry, draws
        self._latent, log_det = geometry.inverse(self._position)
        self._latent_height, self._turn = self._height - log_det, 0

    def _next_rows(self) -> slice:
        """Other draws each time, as a map would flatter those that it was fitted to."""
        stride, self._turn = math.ceil(len(self._position) / _JUMPS), self._turn + 1
        return slice(self._turn % stride, None, stride)

    def _share(self, landed: Tensor, log_ratio: Tensor, local: Linear) -> tuple[float, float]:
        """The mass that these latent landings prove to be missing, and the share that lie outside."""

        def nearness(latent: Tensor) -> Tensor:
            excess = latent.square().sum(-1) - local.inverse(latent)[0].square().sum(-1)
            return torch.stack([excess, latent @ local.shift], -1)

        count = len(self._latent)
        edge = nearness(self._latent).topk(1 + int(_OUTLYING * count), 0).values[-1]
        outside = ~(nearness(landed) <= edge).all(-1)
        accepted = log_ratio.nan_to_num(-math.inf, -math.inf, -math.inf).clamp_max(0).exp() * outside
        bound = float(accepted.mean() - 3 * accepted.std() / len(accepted) ** 0.5)
        proved = bound > _LEAST_MASS + _CHANCE_LANDINGS / count
        return bound / (1 + bound) if proved else 0, float(outside.float().mean())

    def width_at(self, summit: Tensor, height: Tensor) -> Tensor:
        """Of a normal that falls as the peak does. A climb that began at the top has measured none."""
        scales = summit.new_tensor(_PEAK_SCALES)[:, None]
        offsets = self._latent[self._next_rows()][:_PEAK_PROBES]
        probes = (summit + scales[..., None] * offsets).flatten(0, 1)
        drops = height - pull_back(self._geometry.forward, self._evaluate, probes).log_density.view(
            len(scales), -1
        )
        falls = (2 * drops / offsets.square().sum(-1)).nan_to_num(math.inf).abs().median(1).values
        # The widest probes that stay well inside, since wider ones may have reached another mode.
        inside = int((falls < _INSIDE).int().argmax())
        return (scales[inside, 0] / falls[inside].sqrt()).clamp_max(2 * scales[max(0, inside - 1), 0])

    def shares(self, summit: Tensor, width: Tensor) -> Iterator[float]:
        """By mirroring the draws towards a latent `summit`, and then by ever better linear maps onto it."""
        local = Linear.diagonal(summit, width.expand_as(summit), columns_for(len(summit)))
        sides = self._geometry.forward(summit[None])[0].sign() * self._position.sign().mean(0)
        if (flipped := sides < -0.5).any():
            rows = self._next_rows()
            mirrored = self._evaluate(torch.where(flipped, -self._position[rows], self._position[rows]))
            landed = self._geometry.inverse(mirrored.position)[0]
            yield self._share(landed, mirrored.log_density - self._height[rows], local)[0]
        for _ in range(1 + _REFITS):
            rows = self._next_rows()
            landed, log_det = local.forward(self._latent[rows])
            point = pull_back(self._geometry.forward, self._evaluate, landed)
            share, outside = self._share(
                landed, point.log_density + log_det - self._latent_height[rows], local
            )
            yield share
            if outside < 0.1 or (finite := is_finite(point)).sum() < 8:
                return
            weights = torch.ones(int(finite.sum()), dtype=torch.float64, device="cpu")
            local = fit_linear(each(lambda t: t[finite][:, None], point), weights, local)


def _where_computable(engine: Engine) -> Target:
    """A density need not be computable far from its mass, and where it raises it has none."""

    def evaluate(position: Tensor) -> Point:
        with contextlib.suppress(Exception):
            return engine.evaluate(position, 1)
        point = Point(position, position.new_full(position.shape[:1], -math.inf), torch.zeros_like(position))
        for index, row in enumerate(position.split(1)):
            with contextlib.suppress(Exception):
                _, point.log_density[index : index + 1], point.gradient[index : index + 1] = engine.evaluate(
                    row
                )
        return point

    return evaluate


def missed_mass(
    engine: Engine,
    layout: Layout,
    geometry: Bijection,
    seen: Point,
    draws: Callable[[], tuple[Tensor, Tensor]],
    ticks: int,
) -> Missed | None:
    """For one posterior with latent points `seen` `[n, ...]`. `draws` is called only for a suspect."""
    evaluate = _where_computable(engine)
    start = starts(engine, layout, geometry, geometry.forward(seen.position[:1])[0])
    summits = suspects(
        lambda _: lambda latent: pull_back(geometry.forward, evaluate, latent),
        each(lambda t: t[:, None], seen),
        start,
        iterations_for(ticks),
    ).summits
    jumps = _Jumps(evaluate, geometry, draws()) if len(summits.width) else None
    for _ in range(_SUSPECTS):
        if jumps is None or not len(summits.width):
            break
        summit, height, _ = each(lambda t: t[summits.point.log_density.argmax()], summits.point)  # noqa: B023
        width = jumps.width_at(summit, height)
        for share in filter(None, jumps.shares(summit, width)):
            return Missed(share, geometry.forward(summit[None])[0][0])
        apart = (summits.point.position - summit).square().sum(-1) > len(summit) * width.square().clamp_max(1)
        summits = each(lambda t: t[apart], summits)  # noqa: B023
    return None
