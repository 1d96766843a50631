"""Notices when the model changes under persistent chains, and lets their tuning follow it."""

from typing import Any

import torch
from torch import Tensor

from torchmc.adaptation.fisher import fit_linear
from torchmc.adaptation.step_size import nudged
from torchmc.execution.chains import Chains
from torchmc.execution.engine import Engine
from torchmc.kernels import Report
from torchmc.trees import each
from torchmc.warmup.trial import linear_and_flow
from torchmc_flows import Composed, Point, to_model

_REFIT_POINTS = 128
_SHORTEST_REFIT = 8
_STEPS_AFTER_CHANGE = 32
_STEP_RATE = 0.3


def _at_last_centre(values: Tensor) -> Tensor:
    """Snapshots `[time, chain, d]` less the drift of their mean, which is no part of the width."""
    means = values.mean(1, keepdim=True)
    return values - means + means[-1] if values.shape[1] > 2 else values


class Follower:
    """The model is known by its value and gradient at `probe` `[1, d]`."""

    def __init__(self, probe: Tensor) -> None:
        self._probe, self._seen = probe, probe.new_zeros(0)
        self._changed, self._steps_left = False, 0
        self._recent: list[Point] = []

    def settle(self, engine: Engine) -> None:
        """Warmup has just ended, under the model as it is now."""
        self.look(engine)
        self._changed, self._steps_left, self._recent = False, 0, []

    def look(self, engine: Engine) -> bool:
        """Whether the model has changed since warmup."""
        _, log_density, gradient = engine.evaluate(self._probe)
        seen = torch.cat([log_density, gradient[0]]).nan_to_num()
        if not torch.equal(seen, self._seen):
            self._seen, self._changed, self._steps_left = seen, True, _STEPS_AFTER_CHANGE
        return self._changed

    def adapt(self, chains: Chains, report: Report) -> None:
        """Learn from the transition just made. Under a model that stays as it is, tuning does too."""
        if not self._steps_left:
            return
        self._steps_left -= 1
        acceptance = report.acceptance / report.tried
        chains.step = float(nudged(chains.step, acceptance, _STEP_RATE, chains.kernel.longest_step))
        linear, flow = linear_and_flow(chains.geometry)
        self._recent.append(to_model(linear, chains.state.point))
        if len(self._recent) >= max(_SHORTEST_REFIT, _REFIT_POINTS / len(chains.state.point.position)):
            position, log_density, gradient = each(lambda *t: torch.stack(t), *self._recent)
            points = Point(_at_last_centre(position), log_density, _at_last_centre(gradient))
            discount = torch.arange(1, len(position) + 1, dtype=torch.float64, device="cpu")
            point, linear, self._recent = chains.point, fit_linear(points, discount, linear), []
            chains.geometry = linear if flow is None else Composed(linear, flow)
            chains.start(point)

    def state(self) -> dict[str, Any]:
        return {
            "probe": self._probe.clone(),
            "seen": self._seen.clone(),
            "changed": self._changed,
            "steps_left": self._steps_left,
            "recent": [[t.clone() for t in point] for point in self._recent],
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._probe, self._seen = state["probe"].to(self._probe), state["seen"].to(self._probe)
        self._changed, self._steps_left = state["changed"], state["steps_left"]
        self._recent = [Point(*(t.to(self._probe) for t in point)) for point in state["recent"]]
