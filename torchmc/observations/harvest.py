"""The draws and verdicts of one run over many observations, filled in as each is done."""

import math
from typing import Any

import torch
from torch import Tensor

from torchmc.diagnostics.monitor import FEWEST_DRAWS, draws_for_rhat
from torchmc.model.layout import Layout, as_dict
from torchmc.observations.batch import Finished, Plan
from torchmc.options import Request
from torchmc.results.result import Result
from torchmc.sampling.conclusion import blank_statistics
from torchmc.sampling.memory import require_room_for_draws
from torchmc.sampling.selection import Selection

_DRAWS_PER_ESS = 1.6
_NAMED = 5
_SAVED = "draws", "stats", "done", "converged", "problems", "together", "parts_done", "sampling_gradients"


class Harvest:
    def __init__(self, layout: Layout, request: Request, chains: int, count: int) -> None:
        self.selection = selection = Selection(layout, request.keep)
        enough = max(FEWEST_DRAWS, request.ess / chains, draws_for_rhat(1.1, chains, selection.width))
        draws = request.draws or math.ceil(_DRAWS_PER_ESS * enough)
        self.plan = Plan(draws, request.thin or 1, request.ess, judged=draws >= 1.2 * enough)
        require_room_for_draws(selection, request._replace(draws=draws), chains, count)
        like = layout.origin.to(request.device)
        shapes = as_dict(selection.parameters([], chains, 0, like))
        self.draws = {
            k: like.new_full((chains, draws, count, *t.shape[2:]), math.nan) for k, t in shapes.items()
        }
        self.stats = blank_statistics(like.new_zeros(draws, chains, count))
        self.done, self.converged = (torch.zeros(count, dtype=torch.bool, device="cpu") for _ in range(2))
        self.problems: dict[int, str] = {}
        self.together = self.parts_done = self.sampling_gradients = 0

    def add_together(self, finished: Finished) -> None:
        draws, chains, count, _ = finished.columns.shape
        values = self.selection.parameters(
            [finished.columns.flatten(1, 2)], chains * count, draws, finished.columns
        )
        grouped = {k: t.unflatten(0, (chains, count)).transpose(1, 2) for k, t in as_dict(values).items()}
        self._store(finished.observations.cpu(), grouped, finished.stats, self.plan.judged)
        self.together += count

    def add_alone(self, index: int, result: Result, problems: list[str]) -> None:
        if problems:
            self.problems[index] = problems[0]
        self._store(index, as_dict(result.draws), result.stats, not problems)

    def add_refused(self, index: int, reason: str) -> None:
        self.problems[index], self.done[index] = f"its draws are NaN. {reason}", True

    def _store(
        self, where: Tensor | int, draws: dict[str, Tensor], stats: dict[str, Tensor], passed: bool
    ) -> None:
        for wholes, parts in (self.draws, draws), (self.stats, stats):
            for name, part in parts.items():
                wholes[name][:, : part.shape[1], where] = part.to(wholes[name])
        self.done[where], self.converged[where] = True, passed

    def state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SAVED}

    def restore(self, state: dict[str, Any]) -> None:
        device = self.stats["lp"].device
        vars(self).update({name: state[name] for name in _SAVED})
        self.draws, self.stats = ({k: t.to(device) for k, t in d.items()} for d in (self.draws, self.stats))

    def result(self, warmup_gradients: int, interruption: str = "") -> Result:
        count = len(self.done)
        sentences = [f"Observation {index}: {text}" for index, text in sorted(self.problems.items())[:_NAMED]]
        if len(self.problems) > _NAMED:
            sentences.append(
                f"{len(self.problems) - _NAMED} more did not converge; see observation_converged."
            )
        if not self.plan.judged:
            sentences.append(
                f"{self.plan.draws} draws a chain are too few to judge any variable. Ask for more draws, or "
                "let ess= decide."
            )
        if interruption:
            sentences.append(
                f"Sampling was interrupted by {interruption} after {int(self.done.sum())} of {count} "
                "observations. The draws of the others are NaN."
            )
        return Result(
            draws=self.selection.layout.structured(self.draws),
            stats=self.stats,
            converged=not sentences,
            warnings=sentences,
            gradient_evaluations={"warmup": warmup_gradients, "sampling": self.sampling_gradients},
            choices={"observations": f"{self.together} side by side, {count - self.together} one at a time"},
            interrupted=bool(interruption),
            observation_converged=self.converged,
        )
