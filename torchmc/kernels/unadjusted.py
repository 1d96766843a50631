"""Unadjusted isokinetic dynamics. They are biased, and serve only to reach the posterior quickly."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from torchmc.dynamics import DYNAMICS, Phase
from torchmc.kernels.base import Kernel, Noise, Report, Tuning, select
from torchmc_flows import Point, Target

_ISOKINETIC = DYNAMICS["isokinetic"]
_ERROR_VARIANCE = 0.03  # Of one step, per dimension.
_CLIMB_TOLERANCE = 0.3  # Far from the posterior, the error allowed is this share of the height gained.
_UNDO_RATIO = 8.0


class UnadjustedState(NamedTuple):
    point: Point
    momentum: Tensor
    step: Tensor


@dataclass(frozen=True)
class Unadjusted(Kernel):
    """Each chain controls its own step size by the energy error, and undoes a step that went wild."""

    uniforms: ClassVar[int] = 0
    independent: ClassVar[bool] = True

    def start(self, point: Point, tuning: Tuning, noise: Noise) -> UnadjustedState:
        uphill = _ISOKINETIC.draw(point.gradient.clamp(-1e12, 1e12) + noise.normal)
        return UnadjustedState(point, uphill, tuning.step.repeat(len(uphill)))

    def tick(
        self, state: UnadjustedState, target: Target, tuning: Tuning, noise: Noise
    ) -> tuple[UnadjustedState, Report]:
        origin = Phase(state.point, state.momentum)
        moved, error = _ISOKINETIC.leapfrog(origin, target, state.step)
        climb = (moved.point.log_density - state.point.log_density).clamp_min(0)
        allowed = (_ERROR_VARIANCE * state.momentum.shape[-1]) ** 0.5 + _CLIMB_TOLERANCE * climb
        ratio = (error.abs() / allowed).nan_to_num(1e3, 1e3)
        kept = ratio < _UNDO_RATIO
        point, momentum = select(kept, moved, Phase(state.point, noise.normal))
        persistence = (-state.step.clamp_max(1) / tuning.coherence).exp()[:, None]
        momentum = _ISOKINETIC.refresh(momentum, noise.normal, persistence)
        # The error grows as the cube of the step. Half that power keeps one noisy error from ruling.
        step = state.step * ((2 * ratio) ** (-1 / 6)).clamp(0.25, 2.0)
        never = torch.zeros_like(kept)
        report = Report(
            kept, ~never, (-error.abs()).exp().nan_to_num(0), never, never, ~error.isfinite(), never
        )
        return UnadjustedState(point, momentum, step), report
