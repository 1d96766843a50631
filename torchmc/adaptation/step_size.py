"""Step sizes from acceptance rates: by Adam with a decaying rate, or by a nudge that never settles."""

import math
from dataclasses import dataclass

from torch import Tensor

from torchmc.kernels import Kernel

_RATE = 0.2
_MEAN_DECAY = 0.5
_SQUARE_DECAY = 0.9
# Below this miss the update shrinks with the miss, so that noise alone moves the step little.
_SMALL_MISS = 0.05


def nudged(step: Tensor | float, acceptance: Tensor, rate: float, kernel: Kernel) -> Tensor:
    """For many step sizes at once, or one that follows a moving target. NaN means that no step ended."""
    miss = (acceptance - kernel.acceptance_goal(1.0, 1.0)).nan_to_num(0)
    return (step * (rate * miss).exp()).clamp_max(kernel.longest_step)


@dataclass
class StepAdam:
    updates: int = 0
    mean: float = 0.0
    square: float = 0.0

    def update(self, step: float, acceptance: float, goal: float) -> float:
        miss = goal - acceptance
        self.updates += 1
        self.mean += (1 - _MEAN_DECAY) * (miss - self.mean)
        self.square += (1 - _SQUARE_DECAY) * (miss * miss - self.square)
        mean = self.mean / (1 - _MEAN_DECAY**self.updates)
        size = math.sqrt(self.square / (1 - _SQUARE_DECAY**self.updates))
        # Far from the goal, the acceptance no longer tells how far.
        if acceptance < goal / 3:
            return step / 2
        if 1 - acceptance < (1 - goal) / 4:
            return step * 1.5
        return step * math.exp(-_RATE / math.sqrt(self.updates) * mean / (size + _SMALL_MISS))
