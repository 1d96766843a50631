"""A batch of chains: a kernel's state in the latent space of one geometry, with its tuning."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchmc.execution.engine import Block, Engine
from torchmc.execution.latent import latent_density
from torchmc.kernels import Kernel, Noise, Report, Tuning, select
from torchmc.trees import each
from torchmc_flows import Bijection, Point, to_latent, to_model


@dataclass(eq=False)
class Chains:
    """`state` holds this rank's share; points in model space are those of all ranks' chains."""

    engine: Engine
    kernel: Kernel
    geometry: Bijection
    step: Any  # A number, or a tensor `[chain]`.
    coherence: float

    def start(self, point: Point) -> Chains:
        """Begin new transitions from `point`, given in model space."""
        point = self.engine.ranks.own(point)
        self.bind(point)
        self.state: Any = self.kernel.start(to_latent(self.geometry, point), self.tuning, self._noise())
        return self

    def bind(self, like: Point) -> None:
        """Take up the current geometry and the engine's current density."""
        self._like = like.position
        self.latent = latent_density(self.engine.density, self.geometry, like.position)

    @property
    def like(self) -> Tensor:
        """A tensor with the shape, dtype and device of all ranks' positions."""
        return self._like[:1].expand(len(self._like) * self.engine.ranks.size, -1)

    @property
    def gradients_per_tick(self) -> int:
        return max(1, self.kernel.gradients(self._like.shape[1]))

    @property
    def longest_block(self) -> int:
        return self.engine.longest_block(self.kernel, self._like)

    @property
    def tuning(self) -> Tuning:
        step = torch.as_tensor(self.step, dtype=self._like.dtype, device=self._like.device)
        return Tuning(step, self._like.new_tensor(self.coherence))

    @property
    def point(self) -> Point:
        """The latest draws, in model space."""
        return self.engine.ranks.gathered(to_model(self.geometry, self.state.point))

    def advance(self, ticks: int, expected: int = 0) -> Block:
        self.state, block = self.engine.run(
            self.kernel, self.state, self.tuning, self.latent, ticks, expected
        )
        return block

    def complete_transition(self) -> Report:
        """Run until each chain has finished a transition, and hold it there. Returns each one's totals."""
        totals = self._like.new_zeros(len(self._like), len(Report._fields))
        waiting = torch.ones_like(self.state.point.log_density, dtype=torch.bool)
        while waiting.any():
            held = self.state
            block = self.advance(1)
            totals += waiting[:, None] * block.reports[0]
            self.state = select(waiting, self.state, held)
            waiting &= block.report.finished[0] == 0
        return Report(*totals.unbind(1))

    def reevaluate(self) -> None:
        """Begin new transitions from the latest draws, under the engine's current density."""
        self.bind(self.state.point)
        point = self.latent(self.state.point.position.clone())
        self.engine.evaluations += len(self.like)
        self.state = self.kernel.resume(self.state, point, self.tuning, self._noise())

    def _noise(self) -> Noise:
        return each(lambda t: t[0], self.engine.noise(self.kernel, self._like, 1))
