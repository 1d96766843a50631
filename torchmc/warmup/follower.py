"""Notices when the model changes under persistent chains, and lets their tuning follow it."""

from typing import Any

import torch
from torch import Tensor

from torchmc.adaptation.fisher import fit_each, fit_linear
from torchmc.adaptation.step_size import nudged
from torchmc.execution.chains import Chains
from torchmc.execution.engine import Engine
from torchmc.kernels import Report
from torchmc.model.starts import is_finite
from torchmc.trees import each
from torchmc.warmup.trial import linear_and_flow
from torchmc_flows import Composed, PerObservation, Point, to_model

_REFIT_POINTS = 128
_SHORTEST_REFIT = 8
_STEPS_AFTER_CHANGE = 32
_STEP_RATE = 0.3


def _at_last_centre(values: Tensor, posteriors: int) -> Tensor:
    """Snapshots `[time, row, d]` less the drift of each posterior's mean, which is no part of its width."""
    grouped = values.unflatten(1, (-1, posteriors))
    means = grouped.mean(1, keepdim=True)
    return (grouped - means + means[-1]).flatten(1, 2) if grouped.shape[1] > 2 else values


class Follower:
    """The model is known by its value and gradient at `probe`, which has a row for each posterior."""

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
        seen = torch.cat([log_density, gradient.flatten()]).nan_to_num()
        if engine.ranks.any(not torch.equal(seen, self._seen)):
            self._seen, self._changed, self._steps_left = seen, True, _STEPS_AFTER_CHANGE
        return self._changed

    def step(self, chains: Chains, adapt: bool) -> Tensor | None:
        """Model-space positions after one transition; None if a change has left a chain with no density."""
        self.look(chains.engine)
        chains.reevaluate()
        if chains.engine.ranks.any(not is_finite(chains.state.point).all()):
            return None
        report = chains.complete_transition()
        position = chains.geometry.forward(chains.state.point.position)[0]
        if adapt and self._steps_left:
            self._adapt(chains, report)
        return position

    def _adapt(self, chains: Chains, report: Report) -> None:
        """Learn from the transition just made. Under a model that stays as it is, tuning does too."""
        self._steps_left -= 1
        count, rows = len(self._probe), len(chains.like)
        engine, tallies = chains.engine, torch.stack([report.acceptance, report.tried])
        acceptance, tried = engine.ranks.reduced(tallies.view(2, -1, count).sum(1))
        geometry = chains.geometry
        apart = isinstance(geometry, PerObservation)
        step = nudged(chains.tuning.step.flatten()[:count], acceptance / tried, _STEP_RATE, chains.kernel)
        if chains.kernel.uses_step:
            chains.step = step.repeat(rows // count) if apart else engine.ranks.agreed(float(step))
        if not chains.kernel.whitened:
            return
        linear, flow = (geometry, None) if apart else linear_and_flow(geometry)
        self._recent.append(to_model(linear, chains.state.point))
        if len(self._recent) >= max(_SHORTEST_REFIT, _REFIT_POINTS * count / rows):
            position, log_density, gradient = engine.ranks.gathered(
                each(lambda *t: torch.stack(t), *self._recent), 1
            )
            points = Point(_at_last_centre(position, count), log_density, _at_last_centre(gradient, count))
            discount = torch.arange(1, len(position) + 1, dtype=torch.float64, device="cpu")
            fit: Any = fit_each if apart else fit_linear
            linear = engine.led(lambda: fit(points, discount, linear, apart=False))
            point, self._recent = chains.point, []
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
