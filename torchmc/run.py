"""The sampling phase: frozen chains run until the monitor is content, and their draws are judged."""

import math

import torch
from torch import Tensor

from torchmc.diagnostics import mixing, verdict
from torchmc.diagnostics.monitor import FEWEST_DRAWS, Monitor, next_plan
from torchmc.execution.collector import Collector, Draws
from torchmc.model.layout import Layout, as_dict, element_names
from torchmc.progress import Progress
from torchmc.result import Result
from torchmc.trees import each
from torchmc.warmup.plan import Tuned

# Thinning to this autocorrelation time loses about 4% of the effective draws.
_STORED_CORRELATION_TIME = 3.0
_DISCARDED_TIMES = 2.0
_SHORTEST_BLOCK = 8
# A run may give up after this share of its budget, if it is on course to overrun it threefold.
_EARLIEST_SURRENDER = 0.05
_HOPELESS_OVERRUN = 3.0
_BLOCKED_SHARE = 1e-3
_ESS_FOR_RHAT = 100  # For each chain.
_LABOURING = 3.0
_RETUNING_GRADIENTS = 15_000


class Run:
    """With `draws`, exactly that many a chain; otherwise until `ess`, within `budget` gradients."""

    def __init__(
        self, layout: Layout, tuned: Tuned, superchains: int, ess: float, draws: int | None, budget: float
    ) -> None:
        self.layout, self.tuned, self.fixed, self.budget = layout, tuned, draws is not None, budget
        chains, time = tuned.chains, tuned.correlation_time
        position = chains.state.point.position
        thin = max(1, int(time / _STORED_CORRELATION_TIME))
        # Warmup ends at a given tick, which favours costly places, so the first draws go.
        skip = math.ceil(_DISCARDED_TIMES * time / thin)
        self.collector = Collector(position, chains.geometry, tuned.watched, thin, skip)
        self.monitor = Monitor(ess, layout.size, self._columns, superchains)
        # Warmup's estimate is noisy and takes the worst of many, so the first look comes early.
        self.planned = draws or max(FEWEST_DRAWS, math.ceil(0.7 * ess * time / thin / len(position)))
        if not draws:
            affordable = _EARLIEST_SURRENDER * budget * time / tuned.cost / thin / len(position)
            self.planned = min(self.planned, max(FEWEST_DRAWS, math.ceil(affordable)))
        self.ticks = 0
        self.projected = float((self.planned + skip) * thin)  # Transitions a chain.
        self.done = False

    @property
    def gradients(self) -> int:
        return self.ticks * len(self.collector.transitions)

    @property
    def labouring(self) -> bool:
        """Whether the run is on course to cost several times what warmup foresaw."""
        projected = self.gradients * max(1, self.projected / max(1, self.collector.slowest))
        foreseen = self.tuned.cost * max(self.monitor.ess, _ESS_FOR_RHAT * len(self.collector.transitions))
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
        expected = int(missing * (self.ticks + 1) / (collector.slowest + 1))
        ticks = min(max(missing, _SHORTEST_BLOCK), chains.engine.longest_block(chains.state.point.position))
        collector.reserve(self.planned + collector.skip + 1)
        collector.add(chains.advance(ticks, expected))
        self.ticks += ticks
        if self.gradients >= self.budget:
            self.planned, self.done = min(self.planned, collector.complete), True
        elif collector.complete >= self.planned:
            self._plan()
        self.show(progress)

    def show(self, progress: Progress) -> None:
        progress.sampling(self.collector.complete, self.planned, self._status)

    def rest(self) -> None:
        """Leave the chains between transitions, where `Sampler.step` expects them."""
        self.ticks += self.tuned.chains.complete_transition()

    def _status(self) -> str:
        divergences = f"{int(self.collector.stored.totals.diverged.sum())} divergences"
        return ", ".join(filter(None, [self.monitor.status, divergences]))

    def _plan(self) -> None:
        growth = 0.0 if self.fixed else self.monitor.growth(self.collector.first(self.planned).position)
        hopeless = growth * self.gradients > _HOPELESS_OVERRUN * self.budget
        if growth <= 1 or (hopeless and self.gradients > _EARLIEST_SURRENDER * self.budget):
            self.done = True
            return
        self.projected = growth * self.collector.slowest
        self.planned = next_plan(self.planned, growth)
        while self.planned > 8 * _STORED_CORRELATION_TIME * max(
            125, self.monitor.ess / len(self.collector.transitions)
        ):
            self.collector.halve()
            self.planned = math.ceil(self.planned / 2)

    def _columns(self, positions: Tensor) -> Tensor:
        free = positions[..., : self.layout.size]
        names = [variable.name for variable in self.layout.variables if variable.transform is not None]
        if not names:
            return free
        values = as_dict(self.layout.constrain(positions)[0])
        return torch.cat([free, *(values[name].unsqueeze(-1).flatten(2) for name in names)], -1)

    def _column_names(self) -> list[str]:
        constrained = [variable for variable in self.layout.variables if variable.transform is not None]
        return self.layout.free_names() + [
            name for v in constrained for name in element_names(v.name, v.shape)
        ]

    def _problems(self, draws: Draws) -> list[str]:
        stop = (
            "Ask for more draws, or let ess= decide."
            if self.fixed
            else (
                f"Sampling stopped after {self.gradients:,} gradients, as it could not finish within "
                f"max_gradients={self.budget:,.0f}. Raise that, or reparameterise."
            )
        )
        names, positions = self._column_names(), draws.position
        if len(positions) < 2 * mixing.FEWEST_DRAWS:
            laggard = "the slowest chain" if self.gradients >= self.budget else "each chain"
            return [
                f"Too few draws to judge {names[0]} or any other variable: {laggard} has {len(positions)}. {stop}"
            ]
        free_names = names[: self.layout.size]
        if overflowing := self.layout.overflowing(positions):
            return [verdict.overflow(name) for name in overflowing]
        problems = []
        measured = self.monitor.measure(positions)
        shortfall = self.monitor.shortfall(measured)
        worst = int(shortfall.argmax())
        if shortfall[worst] > 1:
            series, figures = self._columns(positions)[..., worst], each(lambda t: t[worst], measured)
            problems.append(verdict.poor_mixing(names[worst], series, figures, self.monitor.ess, stop))
        effective = float(measured.bulk.nan_to_num(1).min())
        problems += verdict.divergences(draws.totals.diverged > 0, positions, free_names, effective)
        # The score identities do not hold for a density that stops at an edge.
        if not problems and draws.totals.blocked.sum() <= _BLOCKED_SHARE * draws.totals.finished.sum():
            problems += verdict.unexplored_tails(draws.latent, draws.score, positions, free_names)
        return problems

    def result(self, warmup_gradients: int) -> Result:
        draws = self.collector.first(min(self.planned, self.collector.complete))
        problems = self._problems(draws)
        values, _ = self.layout.constrain(draws.position.transpose(0, 1))
        values = (
            {name: t.contiguous() for name, t in values.items()}
            if isinstance(values, dict)
            else values.contiguous()
        )
        totals = draws.totals
        stats = {
            "lp": draws.log_density,
            "diverging": totals.diverged > 0,
            "n_steps": draws.ticks.long(),
            "acceptance_rate": totals.acceptance / totals.tried.clamp_min(1),
            "step_size": torch.full_like(draws.log_density, self.tuned.chains.step),
            "refined": totals.refined.long(),
            "out_of_support": totals.blocked.long(),
            "reached_max_treedepth": totals.saturated > 0,
        }
        return Result(
            draws=values,
            stats={name: t.T.contiguous() for name, t in stats.items()},
            converged=not problems,
            warnings=problems,
            gradient_evaluations={"warmup": warmup_gradients, "sampling": self.gradients},
            choices=self.tuned.choices | {"thinning": f"every {self.collector.thin} transitions"},
        )
