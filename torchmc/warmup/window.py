"""A stretch of warmup ticks, and the allowance that all stretches draw on."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc.execution.chains import Chains
from torchmc.kernels import Report
from torchmc.progress import Progress
from torchmc_flows import Point

_MOST_SLICES = 256
_WALLED_SHARE = 0.005
_WINDOW_ELEMENTS = 2**24


def most_slices(position: Tensor, wanted: int = _MOST_SLICES) -> int:
    """How many snapshots of all the chains to hold at once."""
    return max(8, min(wanted, _WINDOW_ELEMENTS // max(1, position.numel())))


class Window(NamedTuple):
    """Snapshots `[time, chain, d]` of all ranks, and whether the chains keep meeting an edge.

    `traces` `[time, chain, k + 1]` follow some coordinates and the log density, `every` ticks apart. In many
    dimensions, the snapshots that fit in memory are too few to show how fast the chains mix.
    """

    latent: Point
    traces: Tensor
    every: int
    walled: bool


@dataclass
class Allowance:
    """The ticks that warmup may still run."""

    progress: Progress
    left: float = math.inf

    def run(
        self,
        chains: Chains,
        phase: str,
        ticks: int,
        block: int,
        observe: Callable[[Report], None] = lambda _: None,
        traced: Tensor | slice = slice(0),
        afterwards: float = 0,
    ) -> Window:
        """Run `ticks` ticks and `observe` each block. About `afterwards` more are likely to follow."""
        position, ranks = chains.like, chains.engine.ranks
        ticks = int(max(1, min(ticks, self.left)))
        apart, every = (math.ceil(ticks / most_slices(t)) for t in (position, position[:, traced]))
        block = min(block, chains.longest_block)
        snapshots, traces, blocked = [], [], position.new_zeros(())
        for done in range(0, ticks, block):
            ran = chains.advance(min(block, ticks - done), int(ticks - done + afterwards))
            report, later = ran.report, ticks - 1 - done
            snapshots.append([t if apart == 1 else t[later % apart :: apart].clone() for t in ran.points])
            path, height, _ = (t[later % every :: every] for t in ran.points)
            traces.append(torch.cat([path[..., traced], height[..., None]], -1))
            blocked += report.blocked.sum()
            observe(report)
            self.progress.warmup(phase, chains.engine.evaluations)
        self.left -= ticks
        latent = Point(*map(torch.cat, zip(*snapshots, strict=True)))
        walled = float(ranks.reduced(blocked)) > _WALLED_SHARE * ticks * len(position)
        return Window(*ranks.gathered((latent, torch.cat(traces)), 1), every, walled)
