"""WALNUTS: the no-U-turn sampler over self-refining steps, with each chain in its own tree."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from torchmc.dynamics import Phase
from torchmc.kernels.base import Noise, Report, Tuning, positive, select, whole
from torchmc.kernels.refinement import Refinement, RefiningKernel
from torchmc_flows import Point, Target


class End(NamedTuple):
    """An end of the orbit, with its momentum pointing outward."""

    phase: Phase
    log_weight: Tensor


class Choice(NamedTuple):
    """The point drawn from some states, and their total weight."""

    point: Point
    log_weight: Tensor


class Marks(NamedTuple):
    """One state for each block size `2^r`, as `[chain, r, d]`, with momentum along the growth."""

    position: Tensor
    momentum: Tensor

    def set(self, mask: Tensor, phase: Phase) -> Marks:
        mask = mask[..., None]
        return Marks(
            torch.where(mask, phase.point.position[:, None], self.position),
            torch.where(mask, phase.momentum[:, None], self.momentum),
        )


class WALNUTSState(NamedTuple):
    point: Point
    step: Tensor
    growing: End
    resting: End
    orbit: Choice
    subtree: Choice
    depth: Tensor
    leaves: Tensor
    first: Marks  # The first state of the open block of size 2^r, for r from 1.
    middle: Marks  # The first state of that block's second half.
    last: Marks  # The last state of its first half.
    refinement: Refinement


def _turned(earlier: Marks, later: Marks) -> Tensor:
    span = later.position - earlier.position
    return ((span * earlier.momentum).sum(-1) < 0) | ((span * later.momentum).sum(-1) < 0)


@dataclass(frozen=True)
class WALNUTS(RefiningKernel):
    """The within-orbit adaptive no-U-turn sampler, deterministic variant.

    Args:
        dynamics: "harmonic", "gaussian" or "isokinetic".
        levels: How many step sizes a step may try, each half the last; 1 gives plain NUTS.
        depth: The most doublings of an orbit.
        tolerance: The energy error above which a step is refined.
    """

    depth: int = 8
    tolerance: float = 1.0
    uniforms: ClassVar[int] = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        whole("depth", self.depth, 1, 20)
        positive("tolerance", self.tolerance)

    @property
    def longest_step(self) -> float:
        return self.motion.longest_step * 0.6  # An orbit needs a few states before it turns.

    def start(self, point: Point, tuning: Tuning, noise: Noise) -> WALNUTSState:
        phase = Phase(point, self.motion.draw(noise.normal))
        zero = torch.zeros_like(point.log_density)
        marks = Marks(*(t[:, None].repeat(1, self.depth, 1) for t in (point.position, phase.momentum)))
        return WALNUTSState(
            point=point,
            step=self.jittered(tuning.step, noise.uniform[0]),
            growing=End(phase, zero),
            resting=End(phase.reversed(), zero),
            orbit=Choice(point, zero),
            subtree=Choice(point, zero - torch.inf),
            depth=zero,
            leaves=zero,
            first=marks,
            middle=marks,
            last=marks,
            refinement=Refinement.idle(phase),
        )

    def tick(
        self, state: WALNUTSState, target: Target, tuning: Tuning, noise: Noise
    ) -> tuple[WALNUTSState, Report]:
        jitter, leaf_draw, merge_draw, coin = noise.uniform.unbind()

        def judge(error: Tensor) -> tuple[Tensor, Tensor]:
            return error.abs() <= self.tolerance, error < torch.inf

        refinement, grew, report = self.refine(
            state.refinement, state.growing.phase, target, state.step, judge
        )
        leaf = End(refinement.candidate.reversed(), state.growing.log_weight - refinement.candidate_error)

        # Within the subtree, leaves are drawn in proportion to their weights.
        total = torch.logaddexp(state.subtree.log_weight, leaf.log_weight)
        taken = grew & (leaf_draw.log() < leaf.log_weight - total)
        subtree = Choice(
            select(taken, leaf.phase.point, state.subtree.point),
            torch.where(grew, total, state.subtree.log_weight),
        )

        # Numbering leaves from 2^depth makes the old orbit the first half of the largest block.
        ranks = torch.arange(self.depth, dtype=total.dtype, device=total.device)
        halves, depth = torch.exp2(ranks).round(), state.depth[:, None]
        number = torch.exp2(depth).round() + state.leaves[:, None]
        place, inner = number % (2 * halves), ranks < depth
        first = state.first.set(grew[:, None] & inner & (place == 0), leaf.phase)
        middle = state.middle.set(grew[:, None] & (place == halves), leaf.phase)
        last = state.last.set(grew[:, None] & inner & (place == halves - 1), leaf.phase)
        newest = Marks(leaf.phase.point.position[:, None], leaf.phase.momentum[:, None])
        turned = _turned(first, newest) | _turned(first, middle) | _turned(last, newest)
        turned = turned & (place == 2 * halves - 1)
        sound = grew & ~(turned & inner).any(-1)

        # A whole subtree is favoured over the old orbit, which moves the draw further.
        merged = sound & (state.leaves + 1 == torch.exp2(state.depth).round())
        adopted = merged & (merge_draw.log() < subtree.log_weight - state.orbit.log_weight)
        drawn = select(adopted, subtree.point, state.orbit.point)
        open_ended = merged & ~(turned & (ranks == depth)).any(-1)
        saturated = open_ended & (state.depth + 1 == self.depth)
        doubling = open_ended & ~saturated
        finished = report.finished & ~(doubling | (sound & ~merged))

        zero = torch.zeros_like(total)
        fresh = Phase(drawn, self.motion.draw(noise.normal))
        growing = select(finished, End(fresh, zero), select(grew, leaf, state.growing))
        resting = select(finished, End(fresh.reversed(), zero), state.resting)
        swap = doubling & (coin < 0.5)
        growing, resting = select(swap, resting, growing), select(swap, growing, resting)
        anew = finished | doubling
        new_depth = torch.where(finished, 0, state.depth + doubling)
        top = anew[:, None] & (ranks == new_depth[:, None])
        orbit_weight = torch.logaddexp(state.orbit.log_weight, torch.where(merged, total, -torch.inf))
        return WALNUTSState(
            point=select(finished, drawn, state.point),
            step=torch.where(finished, self.jittered(tuning.step, jitter), state.step),
            growing=growing,
            resting=resting,
            orbit=Choice(drawn, torch.where(finished, 0, orbit_weight)),
            subtree=Choice(subtree.point, torch.where(anew, -torch.inf, subtree.log_weight)),
            depth=new_depth,
            leaves=torch.where(anew, 0, state.leaves + grew),
            first=first.set(top, resting.phase.reversed()),
            middle=middle,
            last=last.set(top, growing.phase),
            refinement=refinement,
        ), report._replace(finished=finished, saturated=saturated)
