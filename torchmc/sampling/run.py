"""One run of frozen chains: how they are thinned, and when they stop."""

import math

from torchmc.diagnostics.monitor import ESS_PER_CHAIN, FEWEST_DRAWS, Monitor, next_plan
from torchmc.execution.collector import Collector, Draws
from torchmc.model.layout import Layout
from torchmc.options import Request
from torchmc.progress import Progress
from torchmc.warmup.plan import Tuned

# Thinning to this autocorrelation time loses about 4% of the effective draws.
_STORED_CORRELATION_TIME = 3.0
_MOST_STORED_CORRELATION_TIME = 24.0
_DISCARDED_TIMES = 2.0
_SHORTEST_BLOCK = 8
# A run may give up after this share of its budget, if it is on course to overrun it threefold.
_EARLIEST_SURRENDER = 0.05
_HOPELESS_OVERRUN = 3.0
_LABOURING = 3.0
_RETUNING_GRADIENTS = 15_000


class Run:
    def __init__(self, layout: Layout, tuned: Tuned, request: Request, superchains: int) -> None:
        self.layout, self.tuned, self.request = layout, tuned, request
        position = tuned.chains.state.point.position
        self._chain_count = len(position)
        # However slowly the chains mix, the budget must buy enough draws to say what is wrong.
        affordable = (
            _EARLIEST_SURRENDER * request.budget / len(position) * tuned.correlation_time / tuned.cost
        )
        time = min(tuned.correlation_time, max(1, affordable / FEWEST_DRAWS))
        thin = max(1, int(time / _STORED_CORRELATION_TIME))
        # Warmup ends at a given tick, which favours costly places, so the first draws go.
        skip = math.ceil(_DISCARDED_TIMES * time / thin)
        self.collector = Collector(position, tuned.chains.geometry, tuned.watched, thin, skip)
        self.monitor = Monitor(request.ess, layout.columns, superchains)
        # Warmup's estimate is noisy and takes the worst of many, so the first look comes early.
        first_look = min(0.7 * request.ess * time / len(position), affordable)
        self.planned = request.draws or max(FEWEST_DRAWS, math.ceil(first_look / thin))
        self._projected_transitions = float((self.planned + skip) * thin)
        self._ess_needed = max(request.ess, ESS_PER_CHAIN * len(position))
        self._ticks = 0
        self.done = False

    @property
    def gradients(self) -> int:
        return self._ticks * self._chain_count

    @property
    def draws(self) -> Draws:
        return self.collector.first(min(self.planned, self.collector.complete))

    @property
    def labouring(self) -> bool:
        """Whether the run is on course to cost several times what warmup foresaw."""
        projected = self.gradients * self._projected_transitions / max(1, self.collector.slowest)
        foreseen = self.tuned.cost * self._ess_needed
        return (
            not self.done
            and self.gradients > foreseen / 2
            and projected - self.gradients > max(_LABOURING * foreseen, _RETUNING_GRADIENTS)
            and bool((self.collector.transitions >= self.collector.thin).any())
        )

    def advance(self, progress: Progress) -> None:
        """Run one block of ticks, and plan again if every chain has reached the planned count."""
        chains, collector = self.tuned.chains, self.collector
        missing = collector.transitions_until(self.planned)
        expected = max(missing, self._projected_transitions - collector.slowest)
        ticks = min(max(missing, _SHORTEST_BLOCK), chains.engine.longest_block(chains.state.point.position))
        collector.reserve(self.planned + collector.skip + 1)
        collector.add(chains.advance(ticks, int(expected * (self._ticks + 1) / (collector.slowest + 1))))
        self._ticks += ticks
        if self.gradients >= self.request.budget:
            self.done = True
        elif collector.complete >= self.planned:
            self._plan()
        self.show(progress)

    def show(self, progress: Progress) -> None:
        progress.sampling(self.collector.complete, self.planned, self._status)

    def _status(self) -> str:
        divergences = f"{int(self.collector.stored.totals.diverged.sum())} divergences"
        return ", ".join(filter(None, [self.monitor.status, divergences]))

    def _plan(self) -> None:
        growth, budget = (
            0.0 if self.request.draws else self.monitor.growth(self.draws.position),
            self.request.budget,
        )
        hopeless = growth * self.gradients > _HOPELESS_OVERRUN * budget
        if growth <= 1 or (hopeless and self.gradients > _EARLIEST_SURRENDER * budget):
            self.done = True
            return
        self._projected_transitions = growth * self.collector.slowest
        self.planned = next_plan(self.planned, growth)
        while self.planned * self._chain_count > _MOST_STORED_CORRELATION_TIME * self._ess_needed:
            self.collector.halve()
            self.planned = math.ceil(self.planned / 2)
            self.monitor.forget()
