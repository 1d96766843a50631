"""Annealed importance sampling of each observation's integral."""

import math

import torch
from torch import Tensor

from torchmc.adaptation.step_size import nudged
from torchmc.execution.mover import KERNEL, Mover, standard_log_density, tempered, tempered_target
from torchmc_flows import Target

PILOTS = 2
_PILOT_RATE = 0.4


def anneal(target: Target, noise: Tensor, stages: int, generator: torch.Generator | None) -> Tensor:
    """Log importance weights for each observation's integral, from `noise` `[chain, observation, d]`.

    The first `PILOTS` chains set their observation's step size, and get no weight. The others stay
    unbiased, since their own past has no say in their steps.
    """
    chains, count, _ = noise.shape
    # The first stages are short, since a poor proposal changes fastest there.
    powers = [(stage / stages) ** 2 for stage in range(stages + 1)]
    mover = Mover(tempered(target(noise.flatten(0, 1)), powers[1]), generator)
    log_weight, step = noise.new_zeros(chains * count), noise.new_ones(count)
    for before, power, after in zip(powers, powers[1:], [*powers[2:], None], strict=False):
        point = mover.state.point
        log_weight += (point.log_density - standard_log_density(point.position)) * (1 - before / power)
        if after:
            acceptance = mover.tick(tempered_target(target, power), step.repeat(chains)).acceptance
            step = nudged(step, acceptance.view(chains, count)[:PILOTS].mean(0), _PILOT_RATE, KERNEL)
            mover.state = mover.state._replace(point=tempered(mover.state.point, after / power))
    return log_weight.nan_to_num(-math.inf, math.inf, -math.inf).view(chains, count)[PILOTS:]
