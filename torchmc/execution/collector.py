"""Files each chain's draws under its own count of transitions.

A transition's cost depends on where it is, so the states held at a given tick favour costly regions
and all completed draws favour cheap ones. Each chain's first N draws have neither bias.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchmc.execution.engine import Block
from torchmc.kernels import Report
from torchmc.trees import each
from torchmc_flows import Bijection


class Draws(NamedTuple):
    """Tensors `[draw, chain, ...]`. `latent` and `score` cover the watched latent coordinates only."""

    position: Tensor
    log_density: Tensor
    latent: Tensor
    score: Tensor
    ticks: Tensor
    totals: Report  # Summed over the ticks that led to each draw.


class Collector:
    """Keeps every `thin`-th transition, after dropping the first `skip` draws."""

    def __init__(self, like: Tensor, geometry: Bijection, watched: Tensor, thin: int, skip: int) -> None:
        self.geometry, self.watched, self.thin, self.skip = geometry, watched, thin, skip
        chains, size = like.shape
        self.transitions = like.new_zeros(chains, dtype=torch.long)
        scalar, narrow = like.new_zeros(0, chains), like.new_zeros(0, chains, len(watched))
        totals = Report(*[scalar] * len(Report._fields))
        self.stored = Draws(like.new_zeros(0, chains, size), scalar, narrow, narrow, scalar, totals)
        self.slowest = 0

    @property
    def complete(self) -> int:
        """How many draws every chain has."""
        return max(0, self.slowest // self.thin - self.skip)

    def transitions_until(self, draws: int) -> int:
        return (draws + self.skip) * self.thin - self.slowest

    def first(self, draws: int) -> Draws:
        return each(lambda t: t[self.skip : self.skip + draws], self.stored)

    def hardest(self, count: int) -> Tensor:
        """`count` stored positions, favouring those that were slow to reach or are badly fitted."""
        stored = self.stored
        filled = (
            torch.arange(len(stored.ticks), device=stored.ticks.device)[:, None]
            < self.transitions // self.thin
        )
        misfit = (stored.latent + stored.score).square().sum(-1)[filled]
        cumulative = (
            stored.ticks[filled] * (1 + misfit / misfit.median()).nan_to_num(1).clamp_max(30)
        ).cumsum(0)
        marks = (torch.arange(count, device=filled.device) + 0.5) / count * cumulative[-1]
        return stored.position[filled][torch.searchsorted(cumulative, marks)]

    def reserve(self, slots: int) -> None:
        if (missing := slots - len(self.stored.position)) > 0:
            missing += slots // 8
            self.stored = each(lambda t: torch.cat([t, t.new_zeros(missing, *t.shape[1:])]), self.stored)

    def add(self, block: Block) -> None:
        finished = block.report.finished.long()
        counts = self.transitions + finished.cumsum(0)
        slot = (counts - finished) // self.thin
        self.slowest, fastest = torch.stack(counts[-1].aminmax()).tolist()
        self.reserve(fastest // self.thin + 1)
        self.transitions = counts[-1]

        chains = len(self.transitions)
        cell = (slot * chains + torch.arange(chains, device=slot.device)).flatten()
        sums = (self.stored.ticks, *self.stored.totals)
        for total, values in zip(sums, (torch.ones_like(block.report.tried), *block.report), strict=True):
            total.view(-1).index_add_(0, cell, values.flatten())

        kept = (finished * (counts % self.thin == 0)).flatten().nonzero().flatten()
        if len(kept):
            latent, log_density, score = (torch.cat(t)[kept] for t in zip(*block.points, strict=True))
            position, log_det = self.geometry.forward(latent)
            fields = position, log_density - log_det, latent[:, self.watched], score[:, self.watched]
            for store, values in zip(self.stored[:4], fields, strict=True):
                store.flatten(0, 1)[cell[kept]] = values

    def halve(self) -> None:
        """Keep every other draw, from here on and among those stored."""
        self.reserve(len(self.stored.position) + 1)
        even = len(self.stored.position) // 2 * 2
        points = each(lambda t: t[1:even:2].clone(), self.stored[:4])
        self.stored = Draws(*points, *each(lambda t: t[0:even:2] + t[1:even:2], self.stored[4:]))
        self.thin, self.skip = 2 * self.thin, (self.skip + 1) // 2
