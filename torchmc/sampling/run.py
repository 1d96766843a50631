"""One run of frozen chains: how they are thinned, and when they stop."""

import math
from typing import Any

from torch import Tensor

from torchmc.diagnostics.monitor import ESS_PER_CHAIN, FEWEST_DRAWS, Monitor, draws_for_rhat, next_plan
from torchmc.options import Request
from torchmc.progress import Progress
from torchmc.sampling.collector import Collector
from torchmc.sampling.selection import Selection
from torchmc.warmup.plan import Tuned

# Thinning to this autocorrelation time loses about 4% of the effective draws.
_STORED_CORRELATION_TIME = 3.0
_MOST_STORED_CORRELATION_TIME = 24.0
_DISCARDED_TIMES = 2.0
_SLOW_TIME, _SOONER = 12.0, 0.5
_SHORTEST_BLOCK = 8
# A run may give up after this share of its budget, if it is on course to overrun it threefold.
_EARLIEST_SURRENDER = 0.05
_HOPELESS_OVERRUN = 3.0
_LABOURING = 1.5
_RETUNING_GRADIENTS = 15_000
_SAVED = "planned", "projected_transitions", "ticks", "done", "retunings", "patience"


class Run:
    """It may be replaced by a retuned run `retunings` more times, once it has spent `patience` gradients."""

    def __init__(self, selection: Selection, tuned: Tuned, request: Request, superchains: int) -> None:
        self.selection, self.tuned, self.request = selection, tuned, request
        position = tuned.chains.like
        self.chain_count = len(position)
        # However slowly the chains mix, the budget must buy enough draws to say what is wrong.
        affordable = (
            _EARLIEST_SURRENDER * request.budget / len(position) * tuned.correlation_time / tuned.cost
        )
        time = min(tuned.correlation_time, max(1, affordable / FEWEST_DRAWS))
        thin = request.thin or max(1, int(time / _STORED_CORRELATION_TIME))
        # Warmup ends at a given tick, which favours costly places, so the first draws go.
        skip = math.ceil(_DISCARDED_TIMES * time / thin)
        self.collector = Collector(
            tuned.chains, tuned.watched, selection, request.device or position.device, thin, skip
        )
        self.monitor = Monitor(request.ess, superchains, tuned.chains.engine.ranks.by_coordinate)
        # Warmup's estimate is noisy and takes the worst of many, so the first look comes early.
        settling = 0 if superchains else draws_for_rhat(max(1, 0.7 * time), len(position), selection.width)

        def draws_for(transitions: float) -> int:
            transitions = min(max(0.7 * request.ess * time / len(position), transitions), affordable)
            return request.draws or max(FEWEST_DRAWS, math.ceil(transitions / thin))

        self.projected_transitions = float((draws_for(settling) + skip) * thin)
        # A look costs little beside slow draws, and if few columns are slow, R-hat passes sooner.
        self.planned = draws_for(settling * (_SOONER if time > _SLOW_TIME else 1))
        self._ess_needed = max(request.ess, ESS_PER_CHAIN * len(position))
        self.ticks = self.retunings = self.patience = 0
        self.done = False

    @property
    def gradients(self) -> int:
        return self.ticks * self.chain_count * self.tuned.chains.gradients_per_tick

    @property
    def length(self) -> int:
        """The draws that each chain would return now."""
        return min(self.planned, self.collector.complete)

    @property
    def columns(self) -> list[Tensor]:
        return self.collector.columns(self.length)

    @property
    def cost(self) -> float:
        """The gradients for each effective draw, if the run keeps its course."""
        return self.gradients * self.projected_transitions / max(1, self.collector.slowest) / self._ess_needed

    @property
    def wants_retuning(self) -> bool:
        """Whether the run is on course to cost much more than warmup foresaw."""
        projected, foreseen = self.cost * self._ess_needed, self.tuned.cost * self._ess_needed
        return (
            self.retunings > 0
            and not self.done
            and self.gradients > max(self.patience, foreseen / 2)
            and projected - self.gradients > max(_LABOURING * foreseen, _RETUNING_GRADIENTS)
            and self.collector.fastest >= self.collector.thin
        )

    def advance(self, progress: Progress) -> None:
        """Run one block of ticks, and plan again if every chain has reached the planned count."""
        chains, collector, budget = self.tuned.chains, self.collector, self.request.budget
        missing = collector.transitions_until(self.planned)
        expected = max(missing, self.projected_transitions - collector.slowest)
        ticks = min(max(missing, _SHORTEST_BLOCK), chains.longest_block)
        collector.add(chains.advance(ticks, int(expected * (self.ticks + 1) / (collector.slowest + 1))))
        self.ticks += ticks
        if collector.complete >= self.planned:
            self._plan()
        # One stuck chain would otherwise let the others fill the memory.
        self.done |= self.gradients >= budget or self._hopeless(
            self.planned * collector.thin / (collector.slowest + 1)
        )
        self.show(progress)

    def show(self, progress: Progress) -> None:
        progress.sampling(self.collector.complete, self.planned, self._status)

    def state(self) -> dict[str, Any]:
        parts = {"collector": self.collector.state(), "slowest_columns": self.monitor.slowest}
        return parts | {name: getattr(self, name) for name in _SAVED}

    def restore(self, state: dict[str, Any]) -> Run:
        self.collector.restore(state["collector"])
        self.monitor.slowest = state["slowest_columns"]
        vars(self).update({name: state[name] for name in _SAVED})
        return self

    def _status(self) -> str:
        return ", ".join(filter(None, [self.monitor.status, f"{self.collector.divergences} divergences"]))

    def _hopeless(self, growth: float) -> bool:
        spent = self.gradients / self.request.budget
        return spent > _EARLIEST_SURRENDER and growth * spent > _HOPELESS_OVERRUN

    def _plan(self) -> None:
        growth = 0.0 if self.request.draws else self.monitor.growth(self.columns)
        if growth <= 1 or self._hopeless(growth):
            self.done = True
            return
        self.projected_transitions = growth * self.collector.slowest
        self.planned = next_plan(self.planned, growth)
        most = math.inf if self.request.thin else _MOST_STORED_CORRELATION_TIME * self._ess_needed
        while self.planned * self.chain_count > most:
            self.collector.halve()
            self.planned = math.ceil(self.planned / 2)
            self.monitor.forget()
