"""Generalized HMC: one step a transition, partial refresh, and delayed rejection."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from torchmc.dynamics import Phase
from torchmc.kernels.base import Noise, Report, Tuning, select
from torchmc.kernels.refinement import Refinement, RefiningKernel
from torchmc_flows import Point, Target

# A rejection with a smaller energy error is bad luck, and not worth a retry.
_RETRY_ERROR = 2.0


class GHMCState(NamedTuple):
    point: Point
    momentum: Tensor
    slice: Tensor  # Uniform on (-1, 1); its size is the acceptance threshold.
    step: Tensor
    refinement: Refinement


@dataclass(frozen=True)
class GHMC(RefiningKernel):
    """Generalized HMC with Neal's non-reversible acceptance and delayed rejection.

    A proposal is accepted when `log|v| <= -dE`, for a slice variable `v` that drifts slowly. A badly
    failed one is retried with half the step size and twice the steps, up to `levels` stages. All stages
    share the slice's height, so a ghost term is a yes or no: each earlier stage, run back from the
    proposal, must fail badly too.

    Args:
        dynamics: "harmonic", "gaussian" or "isokinetic".
        levels: Stages of delayed rejection; 1 gives a fixed step.
    """

    uniforms: ClassVar[int] = 2

    def acceptance_goal(self, step: float, coherence: float) -> float:
        # A rejection reverses the momentum, which costs more the longer the momentum should last.
        return 0.9 - 0.12 * min(1.0, 2 * step / coherence)

    def start(self, point: Point, tuning: Tuning, noise: Noise) -> GHMCState:
        momentum = self.motion.draw(noise.normal)
        step = self.jittered(tuning.step, noise.uniform[1])
        return GHMCState(
            point, momentum, 2 * noise.uniform[0] - 1, step, Refinement.idle(Phase(point, momentum))
        )

    def resume(self, state: GHMCState, point: Point, tuning: Tuning, noise: Noise) -> GHMCState:
        return self.start(point, tuning, noise)._replace(momentum=state.momentum, slice=state.slice)

    def rescaled(self, slice: Tensor, error: Tensor) -> Tensor:
        """The slice variable at a point `error` higher in energy, for the same height."""
        return slice * error.exp()

    def tick(
        self, state: GHMCState, target: Target, tuning: Tuning, noise: Noise
    ) -> tuple[GHMCState, Report]:
        before = state.refinement
        slack = -state.slice.abs().log() - torch.where(before.checking, before.candidate_error, 0)

        def judge(error: Tensor) -> tuple[Tensor, Tensor]:
            return error <= slack.clamp_min(_RETRY_ERROR), error <= slack

        origin = Phase(state.point, state.momentum)
        refinement, accepted, report = self.refine(before, origin, target, state.step, judge)
        point, backward = select(accepted, refinement.candidate, origin)
        slice = torch.where(accepted, self.rescaled(state.slice, refinement.candidate_error), state.slice)

        persistence = (-tuning.step / tuning.coherence).exp()
        drift, jitter = noise.uniform.unbind()
        momentum = self.motion.refresh(-backward, noise.normal, persistence[..., None])
        slice = (slice + 1 + (1 - persistence * persistence) * drift) % 2 - 1
        finished = report.finished
        return GHMCState(
            point,
            select(finished, momentum, state.momentum),
            torch.where(finished, slice, state.slice),
            torch.where(finished, self.jittered(tuning.step, jitter), state.step),
            refinement,
        ), report
