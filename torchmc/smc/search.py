"""Builds the atlas: climbs to the modes, fits each, and then covers the mass that those fits miss."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc.adaptation.climbing import Summits, climb
from torchmc.execution.engine import Engine
from torchmc.model.density import Density
from torchmc.model.starts import is_finite
from torchmc.progress import Progress
from torchmc.smc.atlas import Atlas
from torchmc.smc.local_fits import fit_by_warmup, fit_mode
from torchmc.smc.scales import NEGLIGIBLE, Scales
from torchmc.smc.tempering import Population, resampled
from torchmc.trees import each, joined, on_host, placed
from torchmc_flows import Linear, Point, pull_back

MOST_MODES = 64
_PILOT_PARTICLES, _PILOT_MOVES, _PILOT_STAGES, _PILOT_KEPT = 256, 4, 150, 0.4
_ROUNDS = 6
_CLIMBS_PER_PARTICLE = 1 / 32
# For each particle, in a round: probes, and the numbers that they may make the density write.
_PROBES_PER_DIMENSION, _PROBE_WORK = 0.75, 2**14
_PROBE_BATCH = 4096
_ITERATIONS, _BRANCH_ITERATIONS, _DEFLATED_ITERATIONS = 250, 80, 20
_VALLEY_PLACES = 0.02, 0.09, 0.27, 0.61
_WEIGHTY = 7.0  # In log mass under the heaviest.
_ALWAYS_FITTED = 8
_EXPLAINED = 0.5
_UNEXPLAINED, _UNEXPLAINED_SHARE, _WARMUPS, _WARMUP_CHAINS = 2.0, 0.08, 4, 16


class Found(NamedTuple):
    """`atlas` has a total mass of one. A `complete` search found nothing of weight in its last round."""

    atlas: Atlas
    description: str
    complete: bool


def _rows(points: Point, chosen: Tensor | slice) -> Point:
    return each(lambda t: t[chosen], points)


class Search:
    """`cloud` `[n, d]` holds draws from the user's start. The effort grows with `particles`."""

    def __init__(
        self, engine: Engine, branches: Density | None, cloud: Tensor, particles: int, progress: Progress
    ) -> None:
        self._branches = branches
        self._engine, self._cloud, self._progress = engine, cloud, progress
        self._centre = placed(on_host(cloud).quantile(0.5, 0), cloud)
        spread = 1.48 * (cloud - self._centre).abs().median(0).values
        self._unit = spread.where(spread > 0, 1)
        self._climbs = max(64, math.ceil(particles * _CLIMBS_PER_PARTICLE))
        affordable = min(_PROBE_WORK / (1 + engine.density.elements), _PROBES_PER_DIMENSION * cloud.shape[1])
        self._probes = math.ceil(particles * max(1, affordable))
        self._scales = Scales(engine, cloud)
        self._modes: list[Tensor] = []
        self._volumes: list[float] = []  # Log mass over peak density.

    def run(self) -> Found:
        path, arrived = self._pilot()
        starts, complete = joined(path, self._evaluate(self._sample(self._cloud, self._climbs))), False
        for number in range(_ROUNDS):
            known, starts = len(self._modes), joined(starts, *self._components(starts))
            crowded = self._take(
                climb(self._evaluate, _rows(starts, is_finite(starts)), self._unit, _ITERATIONS)
            )
            log_mass = self._scales.atlas.log_mass
            complete = not (crowded or number == 0 or (log_mass[known:] > log_mass.max() - _WEIGHTY).any())
            if crowded or complete:
                break
            starts = joined(self._suspects(), self._evaluate(self._spread(self._climbs)))
        modes = self._scales.atlas.log_mass
        warmups = self._cover(arrived)
        weighty = int((modes > self._scales.atlas.log_mass.max() - _WEIGHTY).sum())
        text = f"{len(modes)} found, {weighty} of them with any weight"
        text += f"; {warmups} more maps fitted by warmup" * bool(warmups)
        return Found(self._scales.proposal(), text, complete)

    def _evaluate(self, position: Tensor) -> Point:
        self._progress.count("searching for modes", self._engine.evaluations)
        return self._engine.evaluate(position, 1)

    def _uniform(self, *shape: int) -> Tensor:
        return self._engine.uniform(*shape, like=self._cloud)

    def _sample(self, rows: Tensor, count: int) -> Tensor:
        return rows[(self._uniform(count) * len(rows)).long() % len(rows)]

    def _pilot(self) -> tuple[Point, Point]:
        """Rough tempering from the start, which passes over the small hills that would stop a climb.

        Returns some points from along the way, and the particles at the end.
        """
        atlas = Atlas((Linear.diagonal(self._centre, self._unit),), self._unit.new_zeros(1))
        pilot = Population(self._engine, atlas, 2, _PILOT_PARTICLES // 2, _PILOT_MOVES).begin(len(self._unit))
        path = [pilot.point]
        while pilot.power < 1 and pilot.stages < _PILOT_STAGES and pilot.log_ratio.isfinite().any():
            self._progress.count("searching for modes", self._engine.evaluations)
            pilot.advance(_PILOT_KEPT)
            path.append(pilot.point)
        seen = joined(*path, *[pilot.point] * (len(path) // 3))
        chosen = self._sample(torch.arange(len(seen.position), device=self._unit.device), self._climbs)
        return _rows(seen, chosen), _rows(pilot.point, is_finite(pilot.point))

    def _components(self, starts: Point) -> list[Point]:
        """Where climbs end if each sees only one component of every mixture in the model."""
        if (branches := self._branches) is None:
            return []

        def evaluate(rows: Tensor) -> Point:
            self._engine.evaluations += len(rows)
            return branches.in_chunks(self._engine.batch_size(rows, 1))(rows)

        lots = (
            torch.arange(self._climbs, device=self._unit.device) + self._uniform(self._climbs)
        ) / self._climbs
        point = evaluate(torch.cat([self._sample(starts.position, self._climbs), lots[:, None]], 1))
        unit = torch.nn.functional.pad(self._unit, (0, 1))
        ends = climb(evaluate, _rows(point, is_finite(point)), unit, _BRANCH_ITERATIONS).point.position
        return [self._evaluate(ends[:, :-1])] if len(ends) else []

    def _spread(self, count: int) -> Tensor:
        """Starts at all scales, and of few degrees of freedom.

        In many dimensions, the widest mode draws in nearly every typical point. A narrow one is more likely
        met near the centre, along a few axes or the diagonal, or in the span of the modes that are known.
        """
        size, known = len(self._unit), torch.stack(self._modes)
        offset, dice = self._sample(self._cloud, count) - self._centre, self._uniform(3, count, 1)
        sparse = offset * (self._uniform(count, size) < 2 / size)
        diagonal = self._unit * self._engine.normal(count, 1, like=offset)
        arms = [self._sample(known, count) - self._centre for _ in range(3)]
        spanned = (torch.stack(arms) * self._engine.normal(3, count, 1, like=offset) * 0.7).sum(0)
        offset = torch.where(
            dice[1] < 0.6,
            offset * 0.02 ** dice[0],
            torch.where(dice[1] < 0.8, 1.5 * sparse, diagonal * (dice[1] < 0.9)),
        )
        anchor = torch.where(dice[2] < 0.1, self._sample(known, count), self._centre)
        return anchor + offset + spanned * ((dice[2] > 0.6) | (dice[1] >= 0.9))

    def _suspects(self) -> Point:
        """Where the density most exceeds what the known modes explain, and where that excess leads."""
        atlas, batches = self._scales.atlas, math.ceil(self._probes / _PROBE_BATCH)
        share = math.ceil(self._climbs / batches)

        def best_of(count: int) -> Point:
            probes = self._evaluate(self._spread(count))
            known = atlas.log_density(probes.position)
            excess = atlas.log_ratio(probes, known) / (1 + (known.max() - known).abs())
            return _rows(probes, excess.nan_to_num(-math.inf, -math.inf, -math.inf).topk(share).indices)

        def deflated(position: Tensor) -> Point:
            return pull_back(lambda x: (x, -atlas.log_density(x)), self._evaluate, position)

        probes = joined(*(best_of(_PROBE_BATCH) for _ in range(batches)))
        excess = deflated(probes.position)
        led = climb(
            deflated, _rows(excess, is_finite(excess)), self._unit, _DEFLATED_ITERATIONS
        ).point.position
        return joined(probes, self._evaluate(led)) if len(led) else probes

    def _take(self, summits: Summits) -> bool:
        """Fit each new mode among the summits, highest first. Returns whether there were too many."""
        for mode in self._modes:
            summits = self._apart_from(mode, summits)
        while len(summits.width):
            if self._modes:
                heights, atlas = summits.point.log_density, self._scales.atlas
                volume = len(self._unit) * (summits.width.log() + 2) + self._unit.log().sum()
                weighty = heights + volume.clamp_min(max(self._volumes)) > atlas.log_mass.max() - NEGLIGIBLE
                # A climb that stalled on a kink misjudges its mode, so the first few are fitted regardless.
                weighty |= len(self._modes) < _ALWAYS_FITTED
                if not (new := weighty & (atlas.log_ratio(summits.point) > _EXPLAINED)).any():
                    break
                summits = each(lambda t: t[new], summits)
            if len(self._modes) == MOST_MODES:
                log_mass = self._scales.atlas.log_mass
                return bool((log_mass[-MOST_MODES // 8 :] > log_mass.max() - _WEIGHTY).any())
            peak, width = each(lambda t: t[summits.point.log_density.argmax()], summits)  # noqa: B023
            self._scales.add(fit_mode(self._engine, peak, width.clamp_max(1) * self._unit))
            self._modes.append(peak.position)
            self._volumes.append(float(self._scales.atlas.log_mass[-1] - peak.log_density))
            summits = self._apart_from(peak.position, summits)
        return False

    def _apart_from(self, mode: Tensor, summits: Summits) -> Summits:
        """The summits with a valley between them and `mode`."""
        position, height, _ = summits.point
        if not len(position):
            return summits
        between = position.lerp(mode, position.new_tensor(_VALLEY_PLACES)[:, None, None])
        lowest = self._evaluate(between.flatten(0, 1)).log_density.view(-1, len(position)).amin(0)
        apart = ~(lowest >= height - 1e-3 - 16 * torch.finfo(height.dtype).eps * height.abs())
        return each(lambda t: t[apart], summits)

    def _cover(self, particles: Point) -> int:
        """Fit more maps where the pilot's particles or weighted draws show mass that the atlas lacks."""
        for number in range(_WARMUPS):
            scales = self._scales
            drawn = resampled(scales.log_weight, self._uniform(), _PILOT_PARTICLES)
            points = joined(particles, _rows(scales.draws, drawn))
            missed = _rows(points, scales.atlas.log_ratio(points) > _UNEXPLAINED)
            if len(missed.position) <= _UNEXPLAINED_SHARE * len(points.position):
                if (doubtful := scales.doubtful(_WEIGHTY)) is None:
                    return number
                missed = doubtful
            labels = scales.atlas.log_terms(missed.position).argmax(1)
            rows = self._sample((labels == labels.bincount().argmax()).nonzero().flatten(), _WARMUP_CHAINS)
            scales.add(fit_by_warmup(self._engine, _rows(missed, rows), self._progress))
        return _WARMUPS
