"""Files each chain's draws under its own count of transitions.

A transition's cost depends on where it is, so the states held at a given tick favour costly regions
and all completed draws favour cheap ones. Each chain's first N draws have neither bias.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmc.execution.chains import Chains
from torchmc.execution.engine import Block
from torchmc.kernels import Report
from torchmc.sampling.pages import Pages
from torchmc.sampling.selection import Selection


class Notes(NamedTuple):
    """Tensors `[draw, chain, ...]`. `latent` and `score` cover the watched latent coordinates only."""

    log_density: Tensor
    latent: Tensor
    score: Tensor
    gradients: Tensor
    totals: Report  # Summed over the ticks that led to each draw.


class Collector:
    """Keeps every `thin`-th transition, after dropping the first `skip` draws.

    With no `selection`, only the notes are kept, and their log density is the latent one.
    Counts change only once the draws that they count are stored, so an interrupt may come at any time.
    """

    def __init__(
        self,
        chains: Chains,
        watched: Tensor,
        selection: Selection | None,
        device: torch.device,
        thin: int,
        skip: int,
    ) -> None:
        self._geometry, self._watched, self._selection = chains.geometry, watched, selection
        self.thin, self.skip, self._ranks = thin, skip, chains.engine.ranks
        self._gradients_per_tick = chains.gradients_per_tick
        like = chains.state.point.position
        self._widths = [selection.width if selection else 0, 1, len(watched), len(watched)]
        self.store = Pages(len(like), sum(self._widths), like.new_empty(0, device=device))
        self._totals = like.new_zeros(0, len(like), 1 + len(Report._fields))
        self.transitions = like.new_zeros(len(like), dtype=torch.long)
        self.slowest = self.fastest = 0  # Of all ranks' chains.

    @property
    def complete(self) -> int:
        """How many draws every chain has."""
        return max(0, self.slowest // self.thin - self.skip)

    @property
    def divergences(self) -> int:
        return int(Report(*self._totals[..., 1:].unbind(-1)).diverged.sum())

    def transitions_until(self, draws: int) -> int:
        return (draws + self.skip) * self.thin - self.slowest

    def columns(self, draws: int) -> list[Tensor]:
        """The selection's columns for the first `draws` draws, as pages `[draw, chain, column]`."""
        return [page[..., : self._widths[0]] for page in self.store.between(self.skip, self.skip + draws)]

    def notes(self, draws: int) -> Notes:
        return self._notes(self.skip, self.skip + draws)

    def _notes(self, start: int, stop: int) -> Notes:
        blank = self.store.like.new_empty(0, len(self.transitions), sum(self._widths[1:]))
        rest = torch.cat([blank, *(page[..., self._widths[0] :] for page in self.store.between(start, stop))])
        log_density, latent, score = rest.split(self._widths[1:], -1)
        gradients, *totals = self._totals[start:stop].to(rest.device).unbind(-1)
        return Notes(log_density.squeeze(-1), latent, score, gradients, Report(*totals))

    def hardest(self, count: int) -> Tensor:
        """The columns of `count` stored draws, favouring those slow to reach or badly fitted."""
        slots = (self.transitions // self.thin).to(self.store.like.device)
        notes = self._notes(0, int(slots.max()))
        filled = torch.arange(len(notes.gradients), device=slots.device)[:, None] < slots
        misfit = (notes.latent + notes.score).square().sum(-1)[filled]
        cumulative = (
            notes.gradients[filled] * (1 + misfit / misfit.median()).nan_to_num(1).clamp_max(30)
        ).cumsum(0)
        marks = (torch.arange(count, device=slots.device) + 0.5) / count * cumulative[-1]
        cells = filled.flatten().nonzero().flatten()[torch.searchsorted(cumulative, marks)]
        return self.store.rows(cells)[:, : self._widths[0]].to(self.transitions.device)

    def add(self, block: Block) -> None:
        finished = block.report.finished.long()
        counts = self.transitions + finished.cumsum(0)
        slowest, fastest = self._extremes(counts[-1])
        if (missing := fastest // self.thin + 1 - len(self._totals)) > 0:
            room = self._totals.new_zeros(missing + len(self._totals) // 2, *self._totals.shape[1:])
            self._totals = torch.cat([self._totals, room])

        chains = len(self.transitions)
        cell = (
            (counts - finished) // self.thin * chains + torch.arange(chains, device=counts.device)
        ).flatten()
        counted = torch.nn.functional.pad(block.reports.flatten(0, 1), (1, 0), value=self._gradients_per_tick)
        self._totals.flatten(0, 1).index_add_(0, cell, counted)

        kept = (finished * (counts % self.thin == 0)).flatten().nonzero().flatten()
        if len(kept):
            latent, log_density, score = (t.flatten(0, 1).index_select(0, kept) for t in block.points)
            columns = []
            if self._selection:
                position, log_det = self._geometry.forward(latent)
                columns, log_density = self._selection.columns(position), log_density - log_det
            notes = log_density[:, None], *(t.index_select(1, self._watched) for t in (latent, score))
            self.store.write(cell[kept], torch.cat([*columns, *notes], 1))
        self.transitions, self.slowest, self.fastest = counts[-1], slowest, fastest

    def halve(self) -> None:
        """Keep every other draw, from here on and among those stored."""
        padded = torch.cat([self._totals, torch.zeros_like(self._totals[: len(self._totals) % 2])])
        self.store.pages, self._totals = self.store.halved(), padded[0::2] + padded[1::2]
        self.thin, self.skip = 2 * self.thin, (self.skip + 1) // 2

    def state(self) -> dict[str, Any]:
        counts = {"thin": self.thin, "skip": self.skip, "transitions": self.transitions.clone()}
        return counts | {"pages": self.store.pages, "totals": self._totals}

    def restore(self, state: dict[str, Any]) -> None:
        self.thin, self.skip = state["thin"], state["skip"]
        self.store.pages = [page.to(self.store.like) for page in state["pages"]]
        self._totals = state["totals"].to(self._totals)
        self.transitions = state["transitions"].to(self.transitions)
        self.slowest, self.fastest = self._extremes(self.transitions)

    def _extremes(self, counts: Tensor) -> tuple[int, int]:
        least, minus_most = self._ranks.reduced(torch.stack([counts.min(), -counts.max()]), "MIN").tolist()
        return least, -minus_most
