"""A reversible step that halves its step size until it is accurate; both kernels are built on it.

Level `k` covers the step in `2^k` parts. Levels are tried from the coarsest until one settles, and its
end is the candidate. The move stands only if no coarser level settles on the way back from there, for
then the reversed move picks the same level and returns to the start.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from torchmc.dynamics import DYNAMICS, Dynamics, Phase
from torchmc.kernels.base import Kernel, Report, one_of, select, whole
from torchmc_flows import Target

# A level is abandoned once its energy has ranged this far. The range is the same in both directions.
_LOST_ENERGY_RANGE = 30.0
# A path that leaves the support even in quarter steps has met a boundary, which refining cannot cure.
_BOUNDARY_LEVEL = 2
_JITTER = 0.2


class Refinement(NamedTuple):
    """Progress through one step. With `stage` and `level` at zero and not `checking`, it has not begun."""

    probe: Phase
    candidate: Phase  # With its momentum reversed.
    candidate_error: Tensor
    checking: Tensor
    level: Tensor
    stage: Tensor
    error: Tensor
    highest: Tensor
    lowest: Tensor

    @classmethod
    def idle(cls, phase: Phase) -> Refinement:
        zero = torch.zeros_like(phase.point.log_density)
        return cls(phase, phase, zero, zero.bool(), zero, zero, zero, zero, zero)


@dataclass(frozen=True)
class RefiningKernel(Kernel):
    dynamics: str = "harmonic"
    levels: int = 11
    independent: ClassVar[bool] = True

    def __post_init__(self) -> None:
        one_of("dynamics", self.dynamics, DYNAMICS)
        whole("levels", self.levels, 1, 20)

    @property
    def motion(self) -> Dynamics:
        return DYNAMICS[self.dynamics]

    @property
    def longest_step(self) -> float:
        return self.motion.longest_step

    def first_step(self, dimension: int, misfit: float) -> float:
        return min(self.longest_step, (self.motion.integration_error(dimension, misfit) + 0.01) ** -0.25)

    def jittered(self, step: Tensor, uniform: Tensor) -> Tensor:
        """Each transition's own step size, so that no direction can stay in resonance."""
        return step * (1 - _JITTER / 2 + _JITTER * uniform)

    def needs_check(self, level: Tensor) -> Tensor:
        """Whether coarser levels remain that could settle on the way back."""
        return level > 0

    def refine(
        self,
        state: Refinement,
        origin: Phase,
        target: Target,
        step: Tensor,
        judge: Callable[[Tensor], tuple[Tensor, Tensor]],
    ) -> tuple[Refinement, Tensor, Report]:
        """Spend one gradient on the step from `origin`.

        `judge(energy error)` says whether a level settles, and whether its end is then acceptable.
        Returns the progress, whether the candidate now stands, and a report whose `finished` marks the
        end of the step, successful or not.
        """
        checking, level = state.checking, state.level
        parts = torch.exp2(level).round()
        probe = select(state.stage == 0, select(checking, state.candidate, origin), state.probe)
        probe, error = self.motion.leapfrog(probe, target, step / parts)
        error = state.error + error
        highest, lowest = torch.maximum(state.highest, error), torch.minimum(state.lowest, error)
        stage = state.stage + 1

        intact = highest - lowest < _LOST_ENERGY_RANGE
        running = intact & (stage < parts)
        complete = intact & ~running
        finest = level == self.levels - 1
        outside = ~(error.abs() < torch.inf) & (level >= min(_BOUNDARY_LEVEL, self.levels - 1))
        accurate, acceptable = judge(error)
        settled = (complete & accurate) | outside | (finest & ~running)
        unsettled = ~(running | settled)

        forward = ~checking
        found = forward & settled & complete & acceptable
        descend = (found | (checking & unsettled)) & self.needs_check(level)
        ascend = forward & unsettled
        stands = (found | (checking & unsettled)) & ~descend
        finished = ~(running | ascend | descend)
        tried = forward & ~running & (level == 0)
        report = Report(
            finished=finished,
            tried=tried,
            acceptance=torch.where(tried & complete, (-error.abs()).exp(), 0),
            refined=tried & ascend,
            diverged=finest & ~(intact | outside),
            blocked=forward & outside,
            saturated=torch.zeros_like(finished),
        )
        state = Refinement(
            probe=probe,
            candidate=select(found, probe.reversed(), state.candidate),
            candidate_error=torch.where(found, error, state.candidate_error),
            checking=descend | (checking & running),
            level=torch.where(finished, 0, torch.where(descend, level - 1, level + ascend)),
            stage=torch.where(running, stage, 0),
            error=torch.where(running, error, 0),
            highest=torch.where(running, highest, 0),
            lowest=torch.where(running, lowest, 0),
        )
        return state, stands, report
