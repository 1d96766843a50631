"""Warmup of many posteriors side by side. Each has its own chains, linear map and step size."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchmc.adaptation.fisher import Evidence, fit_each
from torchmc.adaptation.step_size import nudged
from torchmc.execution.chains import Chains
from torchmc.execution.engine import Engine
from torchmc.kernels import Kernel, Report, select
from torchmc.model.starts import is_finite, jitter
from torchmc.progress import Progress
from torchmc.trees import each
from torchmc.warmup.explore import change_map, first_scale, near_equilibrium, next_window, unadjusted_chains
from torchmc.warmup.window import Allowance
from torchmc_flows import Linear, PerObservation, Point, to_model

COHERENCE = 1.2
# Of steps refined. More is the mark of a neck, which a linear map can miss in silence.
STIFF_SHARE = 0.02
_NOISE_MARGIN = 2.5
_START_ATTEMPTS = 12
_MOST_EXPLORING = 300
_FIT_SLICES = 64
_WINDOWS = 16, 32, 24  # The map is refitted between them.
_POINTS_PER_DIMENSION = 16
_BLOCK = 4
_STEP_RATE = 1.5


class Tunings(NamedTuple):
    """By observation: its map and step, and its chains `[observation, chain, ...]`."""

    maps: Linear
    step: Tensor
    point: Point


def by_observation[Tree](rows: Tree, count: int, axis: int = 0) -> Tree:
    """Split the row axis of each tensor into chains and observations, and put the observations first."""
    return each(lambda t: t.unflatten(axis, (-1, count)).movedim(axis + 1, 0), rows)


def as_rows[Tree](grouped: Tree) -> Tree:
    return each(lambda t: t.transpose(0, 1).flatten(0, 1), grouped)


def _disperse(engine: Engine, origin: Tensor, rows: int) -> Point:
    point = engine.evaluate(jitter(origin, rows, 0, engine.generator))
    for attempt in range(1, _START_ATTEMPTS):
        if (finite := is_finite(point)).all():
            break
        point = select(finite, point, engine.evaluate(jitter(origin, rows, attempt, engine.generator)))
    return point


def _explore(engine: Engine, point: Point, count: int) -> tuple[PerObservation, Point, Tensor]:
    position, _, gradient = by_observation(point, count)
    size = position.shape[-1]
    guess = torch.vmap(lambda x, g: Linear.diagonal(x.mean(0), first_scale(g), size))(position, gradient)
    geometry = PerObservation(each(Tensor.contiguous, guess))
    chains, evidence = unadjusted_chains(engine, geometry, point), Evidence()
    hopeless = ~by_observation(is_finite(point), count).all(1)
    calm = torch.zeros_like(hopeless, dtype=torch.long)
    while not (hopeless | (calm >= 2)).all() and evidence.now < _MOST_EXPLORING:
        ticks = next_window(position.shape[1], evidence.now)
        latent = Allowance(Progress(False)).run(chains, "exploring", ticks, ticks).latent
        points = to_model(geometry, latent)
        point = each(lambda t: t[-1], points)
        evidence.add(points, ticks)
        # Among many observations some fail the test by chance each time, so passes need not be in a row.
        calm += torch.vmap(near_equilibrium)(by_observation(latent, count, axis=1))
        geometry = fit_each(*evidence.recent(_FIT_SLICES), geometry, apart=True)
        change_map(chains, geometry, point, chains.state.step, evidence.now)
    return geometry, point, ~hopeless & (calm >= 2)


def tune(
    engine: Engine, kernel: Kernel, origin: Tensor, count: int, chain_count: int
) -> tuple[Tunings, Tensor]:
    """Warm up `count` observations, on an engine whose density is theirs, and mark those that it suits.

    One that has not reached its posterior, or whose steps are often refined, needs more than a linear map.
    """
    geometry, point, arrived = _explore(engine, _disperse(engine, origin, count * chain_count), count)
    step = origin.new_full((count,), kernel.first_step(len(origin), 1.0))
    chains = Chains(engine, kernel, geometry, step.repeat(chain_count), COHERENCE)

    reports: list[Report] = []

    def observe(report: Report) -> None:
        nonlocal step
        totals = Report(*(t.reshape(-1, count).sum(0) for t in report))
        reports.append(totals)
        step = nudged(step, totals.acceptance / totals.tried, _STEP_RATE / (1 + number), kernel)
        chains.step = step.repeat(chain_count)

    stretch = max(1, _POINTS_PER_DIMENSION * len(origin) // (chain_count * max(_WINDOWS)))
    for number, ticks in enumerate(_WINDOWS):
        chains.geometry = geometry
        reports.clear()
        chains.start(point)
        latent = Allowance(Progress(False)).run(chains, "tuning", ticks * stretch, _BLOCK, observe).latent
        point = chains.point
        if number < len(_WINDOWS) - 1:
            discount = torch.arange(1, len(latent.position) + 1, dtype=torch.float64, device="cpu")
            geometry = fit_each(to_model(geometry, latent), discount, geometry, apart=False)
    last = each(lambda *parts: torch.stack(parts).sum(0), *reports)
    smooth = last.refined <= _NOISE_MARGIN * STIFF_SHARE * last.tried
    return Tunings(geometry.maps, step, by_observation(point, count)), arrived & smooth
