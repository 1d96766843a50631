"""Samples tuned observations side by side, each until its own diagnostics pass.

All return the same number of draws. One that falls short runs as long again and keeps every other draw.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc.diagnostics import verdict
from torchmc.diagnostics.monitor import Monitor
from torchmc.execution.chains import Chains
from torchmc.execution.engine import Engine
from torchmc.kernels import Kernel, Report
from torchmc.model.headroom import loses_mass
from torchmc.model.precision import too_coarse
from torchmc.observations.data import ObservedDensity
from torchmc.observations.tuning import COHERENCE, STIFF_SHARE, Tunings, as_rows
from torchmc.sampling.collector import Collector, Notes
from torchmc.sampling.conclusion import BLOCKED_SHARE, statistics
from torchmc.sampling.missed_mass import iterations_for, starts, suspects
from torchmc.sampling.selection import Selection
from torchmc.trees import each
from torchmc_flows import PerObservation, Point, Target, pull_back, to_model

# A posterior that needs more thinning than this may have a neck, and gets a warmup that can fit a flow.
_MOST_THINNING = 8
_INDEPENDENT_STEP = 1.2
_SKIPPED = 2
_PATIENCE = 1.5  # Times the ticks that the median chain took.
_SHORTEST_BLOCK = 4
_SEEN_DRAWS = 8


class Plan(NamedTuple):
    """`draws` a chain, at least `thin` transitions apart. If `judged`, they are enough to reach `ess`."""

    draws: int
    thin: int
    ess: int
    judged: bool


class Finished(NamedTuple):
    """Observations' stored `columns` `[draw, chain, observation, column]`, and their `Result.stats`."""

    observations: Tensor
    columns: Tensor
    stats: dict[str, Tensor]


class _Group(NamedTuple):
    """Observations at one thinning, with their notes so far `[draw, chain, observation, ...]` if any."""

    observations: Tensor
    tunings: Tunings
    notes: Notes | None

    def part(self, chosen: Tensor) -> _Group:
        notes = each(lambda t: t[:, :, chosen], self.notes)
        return _Group(self.observations[chosen], each(lambda t: t[chosen], self.tunings), notes)


def _merged(early: Notes, late: Notes) -> Notes:
    both = each(lambda a, b: torch.cat([a, b]), early, late)
    gradients, totals = each(lambda t: t[::2] + t[1::2], (both.gradients, both.totals))
    return Notes(both.log_density[1::2], both.latent[1::2], both.score[1::2], gradients, totals)


class Batch(NamedTuple):
    engine: Engine
    density: ObservedDensity
    kernel: Kernel
    selection: Selection
    plan: Plan

    def sample(self, observations: Tensor, tunings: Tunings) -> Iterator[Finished]:
        """Yield the observations that pass. The rest need sampling on their own."""
        everyone, most = _Group(observations, tunings, None), max(_MOST_THINNING, self.plan.thin)
        guess = (_INDEPENDENT_STEP / tunings.step).log2().ceil().clamp(0, 20).exp2().clamp_min(self.plan.thin)
        for thin in guess[guess <= most].unique().long().tolist():
            group = self._extended(everyone.part(guess == thin), thin)
            while len(group.observations):
                finished, passed = self._judge(group)
                yield finished
                if passed.all() or 2 * thin > most:
                    break
                group, thin = self._extended(group.part(~passed), thin), 2 * thin

    def _extended(self, group: _Group, thin: int) -> _Group:
        """The group with another run's draws, less those observations that lag or prove stiff."""
        maps, step, point = group.tunings
        geometry, like = PerObservation(maps), point.position
        self.engine.density = self.density.of(group.observations)
        chains = Chains(self.engine, self.kernel, geometry, step.repeat(like.shape[1]), COHERENCE)
        chains.start(as_rows(point))
        watched = torch.arange(like.shape[-1], device=like.device)
        collector = Collector(chains, watched, None, like.device, thin, 0 if group.notes else _SKIPPED)
        longest = chains.longest_block
        needed, ticks, deadline = collector.transitions_until(self.plan.draws), 0, math.inf
        while (missing := needed - collector.slowest) > 0 and ticks < deadline:
            ticks += (block := min(max(missing, _SHORTEST_BLOCK), longest))
            collector.add(chains.advance(block, missing))
            if collector.transitions.median() >= needed:
                deadline = min(deadline, _PATIENCE * ticks + _SHORTEST_BLOCK)
        notes = collector.notes(self.plan.draws)
        # The chains go on from their last draws: where they stand at the last tick depends on the cost.
        last = to_model(geometry, Point(notes.latent[-1], notes.log_density[-1], notes.score[-1]))
        point = each(lambda t: t.unflatten(0, (-1, len(like))).transpose(0, 1), last)
        notes = each(lambda t: t.unflatten(1, (-1, len(like))), notes)
        notes = _merged(group.notes, notes) if group.notes else notes
        refined, tried = (t.sum((0, 1)) for t in (notes.totals.refined, notes.totals.tried))
        punctual = (collector.transitions >= needed).view(-1, len(like)).all(0)
        kept = punctual & (refined <= STIFF_SHARE * tried)
        group = _Group(group.observations, group.tunings._replace(point=point), notes)
        return group if kept.all() else group.part(kept)

    def _suspected(self, group: _Group, draw: Tensor) -> Tensor:
        """The observations that may have mass elsewhere. Sampled on their own, they get the full search."""
        notes, maps = group.notes, group.tunings.maps
        assert notes is not None

        def target_of(owners: Tensor) -> Target:
            self.engine.evaluations += len(owners)
            geometry = PerObservation(each(lambda t: t[owners], maps))
            return partial(pull_back, geometry.forward, self.density.of(group.observations[owners]))

        seen = each(
            lambda t: t[-_SEEN_DRAWS:].flatten(0, 1), Point(notes.latent, notes.log_density, notes.score)
        )
        start = starts(self.engine, self.selection.layout, PerObservation(maps), draw)
        return suspects(target_of, seen, start, iterations_for(self.plan.draws)).owners

    def _judge(self, group: _Group) -> tuple[Finished, Tensor]:
        notes, count = group.notes, len(group.observations)
        assert notes is not None
        position, log_det = PerObservation(group.tunings.maps).forward(notes.latent)
        columns = torch.cat(self.selection.columns(position.flatten(0, 2)), 1).unflatten(
            0, position.shape[:3]
        )
        notes = notes._replace(log_density=notes.log_density - log_det)
        totals = Report(*(t.sum((0, 1)) for t in notes.totals))
        passed = totals.diverged <= verdict.TOLERATED_FAILURES * self.plan.ess
        passed &= passed.new_tensor([not too_coarse(values) for values in notes.log_density.unbind(2)])
        crowding = self.selection.crowding(columns)
        passed &= ~loses_mass(crowding, columns.shape[:2].numel(), self.plan.ess).any(1).to(passed.device)
        if self.plan.judged:
            monitor = Monitor(self.plan.ess, superchains=0)
            shortfall = monitor.shortfall(monitor.measure([columns.flatten(2)])).view(count, -1).amax(1)
            errors, threshold = verdict.tail_errors(notes.latent.flatten(2), notes.score.flatten(2))
            walled = totals.blocked > BLOCKED_SHARE * totals.finished
            balanced = (errors.view(count, -1).amax(1) < threshold).to(walled.device) | walled
            passed &= (shortfall <= 1).to(walled.device) & balanced
            passed[self._suspected(group, position[-1, 0])] = False
        stats = {name: t[:, :, passed] for name, t in statistics(notes, group.tunings.step).items()}
        return Finished(group.observations[passed], columns[:, :, passed], stats), passed
