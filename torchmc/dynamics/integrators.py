"""Palindromic integrators, cut into stages of one gradient each."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchmc.dynamics.momentum import Dynamics, Phase
from torchmc_flows import Target


class Integrator(NamedTuple):
    """Each stage is a kick, a drift and a kick, as fractions of the step."""

    stages: tuple[tuple[float, float, float], ...]

    def advance(
        self, dynamics: Dynamics, phase: Phase, target: Target, step: Tensor, index: Tensor
    ) -> tuple[Phase, Tensor]:
        """Run each chain's `index`-th stage since it set out; also return the energy error."""
        step = step[:, None]
        times = [step * fraction for fraction in self.stages[0]]
        for number, stage in enumerate(self.stages[1:], 1):
            due = (index % len(self.stages) == number)[:, None]
            times = [torch.where(due, step * part, time) for part, time in zip(stage, times, strict=True)]
        moved, kinetic = dynamics.advance(phase, target, *times)
        return moved, phase.point.log_density - moved.point.log_density + kinetic


_MCLACHLAN = 0.1931833275037836

INTEGRATORS = {
    "leapfrog": Integrator(((0.5, 1.0, 0.5),)),
    "minimal_norm": Integrator(((_MCLACHLAN, 0.5, 0.5 - _MCLACHLAN), (0.5 - _MCLACHLAN, 0.5, _MCLACHLAN))),
}
