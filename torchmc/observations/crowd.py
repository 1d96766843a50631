"""Persistent chains of the observations that a linear map each will serve."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmc.execution.chains import Chains
from torchmc.execution.engine import Engine
from torchmc.kernels import Kernel
from torchmc.observations.data import ObservedDensity
from torchmc.observations.tuning import COHERENCE, Tunings, as_rows, by_observation, tune
from torchmc.trees import each
from torchmc.warmup.follower import Follower
from torchmc.warmup.snapshot import restore_chains, snapshot_chains
from torchmc_flows import PerObservation


class Crowd(NamedTuple):
    members: Tensor
    chains: Chains
    follower: Follower

    @classmethod
    def warmed(
        cls, engine: Engine, density: ObservedDensity, kernel: Kernel, part: Tensor, like: Tensor
    ) -> Crowd | None:
        """Of the observations in `part`, those that suit, if any do. `like` is `init` for each chain."""
        engine.density = density.of(part)
        tunings, suits = tune(engine, kernel, like[0], len(part), len(like))
        if not suits.any():
            return None
        members, (maps, step, point) = each(lambda t: t[suits], (part, tunings))
        engine.density, follower = density.of(members), Follower(point.position[:, 0].contiguous())
        follower.settle(engine)
        chains = Chains(engine, kernel, PerObservation(maps), step.repeat(len(like)), COHERENCE)
        return cls(members, chains.start(as_rows(point)), follower)

    @property
    def tunings(self) -> Tunings:
        count, geometry = len(self.members), self.chains.geometry
        assert isinstance(geometry, PerObservation)
        return Tunings(geometry.maps, self.chains.step[:count], by_observation(self.chains.point, count))

    def changed(self, density: ObservedDensity) -> bool:
        self.chains.engine.density = density.of(self.members)
        return self.follower.look(self.chains.engine)

    def step(self, density: ObservedDensity, adapt: bool) -> Tensor | None:
        """Positions `[chain, member, d]`; None if the chains need a new warmup."""
        self.chains.engine.density = density.of(self.members)
        position = self.follower.step(self.chains, adapt)
        return None if position is None else position.unflatten(0, (-1, len(self.members)))

    def state(self) -> dict[str, Any]:
        parts = {"chains": snapshot_chains(self.chains), "follower": self.follower.state()}
        return parts | {"members": self.members.clone()}

    @classmethod
    def restored(
        cls, state: dict[str, Any], engine: Engine, density: ObservedDensity, kernel: Kernel, like: Tensor
    ) -> Crowd:
        members, follower = state["members"].to(like.device), Follower(torch.empty_like(like))
        follower.restore(state["follower"])
        engine.density, rows = density.of(members), like.repeat(len(members), 1)
        return cls(members, restore_chains(state["chains"], engine, rows, kernel, False), follower)
