"""Adjusted warmup of one kernel in one geometry: tunes it, and measures what a draw costs."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmc.adaptation.fisher import Evidence, fit_linear
from torchmc.adaptation.step_size import StepAdam
from torchmc.adaptation.variational import FittedFlow, divergence
from torchmc.diagnostics.mixing import FEWEST_DRAWS, by_coordinate, ess, ess_alone, split
from torchmc.diagnostics.monitor import ESS_PER_CHAIN
from torchmc.execution.chains import Chains
from torchmc.execution.engine import Engine
from torchmc.kernels import Kernel, Report
from torchmc.trees import each
from torchmc.warmup.stragglers import restarted, stragglers
from torchmc.warmup.window import Allowance, Window, most_slices
from torchmc_flows import Bijection, Composed, Linear, Point, to_latent, to_model

FIRST_WINDOW = 32
_UPDATES_PER_WINDOW = 8
_FIT_SLICES = 128
_TRACED = 512
_SETTLED_TIMES = 6  # Autocorrelation times in a window.
_SETTLED_STEP_CHANGE = 0.2
_APART_WINDOW = 512
_APART_ESS, _ALONE_ESS = 2.0, 12.0  # Of a chain: in the pool, and by itself.
_REFINED_RATE, _RETRY_WEIGHT, _MOST_CAUTION = 0.2, 5.0, 0.65
# Sampling follows under this graph unless a flow replaces it, at a few ticks an effective draw or more.
_KEPT_SHARE, _LEAST_COST = 0.5, 4.0
_DIFFUSIVE_COST = 10.0
_LONGEST_COHERENCE = 3.0  # In crossing times.


def misfit(latent: Point) -> Tensor:
    """Each coordinate's Fisher divergence from a standard normal, with wild points tamed."""
    return (latent.position + latent.gradient).square().clamp_max(25).flatten(0, -2).mean(0)


def bend(latent: Point) -> float:
    """How far from normal the target is: the typical error of the trapezoid rule between two visits.

    It is zero for any normal target, however badly the linear map fits.
    """
    (x, later_x), (height, later_height), (g, later_g) = (
        (t[: len(t) // 2], t[-(len(t) // 2) :]) for t in latent
    )
    return float((later_height - height - ((later_x - x) * (g + later_g)).sum(-1) / 2).abs().mean())


def _widest_scale(position: Tensor) -> float:
    """The standard deviation of the widest direction, found on half of the points and read off the rest."""
    rows = (position - position.mean((0, 1))).transpose(0, 1).flatten(0, 1)
    search, held_out = rows.tensor_split(2)
    variance = rows.square().mean(0)
    direction = variance
    for _ in range(4):
        direction = torch.nn.functional.normalize(search @ direction @ search, dim=0)
    return float(torch.fmax((held_out @ direction).square().mean(), variance.max()).nan_to_num(1).sqrt())


def _least_ess(series: Tensor) -> Tensor:
    halves = split(series)
    return ess(torch.cat([halves, (halves - halves.mean((1, 2), keepdim=True)).abs()])).view(2, -1).amin(0)


def linear_and_flow(geometry: Any) -> tuple[Linear, Bijection | None]:
    """The parts of a trial's geometry."""
    return (geometry, None) if isinstance(geometry, Linear) else geometry


class _Review(NamedTuple):
    """What a window showed. It `improved` if the refitted map or the restarts change much.

    Chains are `apart` if each mixes well in everything while together they do not, as in separate modes.
    """

    cost: float
    coherence: float
    bend: float
    stuck: Tensor
    linear: Linear
    misfit: Tensor
    improved: bool
    apart: bool


class Trial:
    """Chains under a fitted flow (if any) over a `linear` map that is refitted after each window.

    `cost` is the gradients that one effective draw of the slowest coordinate took in the last window.
    `promised` is the flow's divergence on the points that it was fitted to.
    """

    def __init__(self, engine: Engine, kernel: Kernel, fitted: FittedFlow, seen: Point) -> None:
        """`seen` holds model-space points `[time, chain, d]`, and the chains start from the last."""
        self.linear, self.flow, self.hierarchy, self.tails, self.promised = fitted
        self._inner = seen if self.flow is None else to_latent(self.flow, seen)
        self.misfit = engine.led(lambda: misfit(to_latent(self.linear, self._inner)))
        step = engine.led(lambda: kernel.first_step(len(self.misfit), float(self.misfit.sum())))
        self.chains = Chains(engine, kernel, self.geometry, step, 1.0).start(each(lambda t: t[-1], seen))
        self.evidence = Evidence()
        self.adam, self._refined = StepAdam(), 0.0
        self.window = self.restarts = 0
        self.cost = self.bend = math.inf
        self.gradients_per_transition = 1.0
        self.settled = self.apart = False

    @classmethod
    def after(cls, chains: Chains, fitted: FittedFlow, seen: Point) -> Trial:
        """A trial of another geometry, with the engine and kernel of `chains`."""
        return cls(chains.engine, chains.kernel, fitted, seen)

    @property
    def fitted(self) -> FittedFlow:
        return FittedFlow(self.linear, self.flow, self.hierarchy, self.tails, self.promised)

    @property
    def geometry(self) -> Bijection:
        return self.linear if self.flow is None else Composed(self.linear, self.flow)

    def loss(self, slices: int) -> float:
        """The divergence on the points of `seen(slices)`."""
        return self.chains.engine.led(lambda: float(divergence(self.linear, self._thinned(slices)).sum()))

    def _thinned(self, slices: int) -> Point:
        stride = math.ceil(len(self._inner.position) / slices)
        return each(lambda t: t[(len(t) - 1) % stride :: stride], self._inner)

    def seen(self, slices: int) -> Point:
        """At most `slices` snapshots of the last window, in model space, ending with its last."""
        inner = self._thinned(slices)
        return inner if self.flow is None else to_model(self.flow, inner)

    def lengthen(self, allowance: Allowance, window: int) -> Trial:
        """Run ever longer windows until it has settled, or one has reached `window` ticks."""
        while not self.settled and self.window < window and allowance.left > 0:
            self.advance(allowance)
        return self

    def advance(self, allowance: Allowance, ticks: int = 0) -> None:
        """Run a window, by default twice as long as the last, and retune from it."""
        chains = self.chains
        self.window = ticks = int(min(ticks or 2 * self.window or FIRST_WINDOW, max(1, allowance.left)))
        steps, transitions = [], []

        def observe(report: Report) -> None:
            sums = torch.stack([report.finished, report.tried, report.acceptance, report.refined]).sum((1, 2))
            finished, tried, acceptance, refined = chains.engine.ranks.reduced(sums).tolist()
            if tried and chains.kernel.uses_step:
                self._refined += (refined / tried - self._refined) * _REFINED_RATE
                goal = chains.kernel.acceptance_goal(chains.step, chains.coherence)
                # Retries mean a stiff region, in which a step that suits the bulk holds chains for long.
                goal += min(_RETRY_WEIGHT * self._refined, _MOST_CAUTION * (1 - goal))
                step = self.adam.update(chains.step, acceptance / tried, goal)
                chains.step = min(step, chains.kernel.longest_step)
            steps.append(chains.step)
            transitions.append(finished / len(chains.like))

        phase = "tuning" if self.flow is None else "tuning with a flow"
        traced = self.misfit.topk(min(_TRACED, len(self.misfit))).indices
        cost = min(self.cost, ticks) / chains.gradients_per_tick if self.cost < math.inf else _LEAST_COST
        afterwards = _KEPT_SHARE * ESS_PER_CHAIN * max(cost, _LEAST_COST)
        block = math.ceil(ticks / _UPDATES_PER_WINDOW)
        window = allowance.run(chains, phase, ticks, block, observe, traced, afterwards)
        self.gradients_per_transition = ticks * chains.gradients_per_tick / max(1, sum(transitions))
        if len(window.latent.position) < 2 * FEWEST_DRAWS:
            return
        self._inner = to_model(self.linear, window.latent)
        review = chains.engine.led(lambda: self._review(window))
        self.cost, chains.coherence, self.bend, stuck, self.linear, self.misfit, improved, self.apart = review
        point = each(lambda t: t[0], self.seen(1))
        if stuck.any():
            point, self.restarts = restarted(point, stuck), self.restarts + int(stuck.sum())
        if improved:
            self.adam = StepAdam()
        chains.geometry = self.geometry
        chains.start(point)
        steady = abs(math.log(steps[-1] / steps[(len(steps) - 1) // 2])) < _SETTLED_STEP_CHANGE
        self.settled = (
            steady and not improved and ticks * chains.gradients_per_tick >= _SETTLED_TIMES * self.cost
        )
        self.settled |= self.apart  # No longer window would change that.

    def _review(self, window: Window) -> _Review:
        latent, traces, every, walled = window
        sizes = by_coordinate(_least_ess, traces).nan_to_num(1)
        effective = float(sizes[:-1].min())
        cost = max(1, every * traces[..., 0].numel() / effective) * self.chains.gradients_per_tick
        self.evidence.add(self._inner, self.window)
        if (stuck := stragglers(latent)).any():
            self.evidence.forget(stuck)
        linear = self.linear
        if self.chains.kernel.whitened:
            recent = self.evidence.recent(most_slices(latent.position[0], _FIT_SLICES))
            linear = fit_linear(*recent, linear, walled=walled)
        left = misfit(to_latent(linear, self._inner))
        improved = float(misfit(latent).sum()) > 2 * float(left.sum()) + 0.3 or bool(stuck.any())
        coherence = self._coherence(latent, cost, float(sizes[-1]) / effective)
        apart = self.window >= _APART_WINDOW and effective < _APART_ESS * traces.shape[1]
        apart = apart and bool(by_coordinate(ess_alone, traces).min() > _ALONE_ESS)
        return _Review(cost, coherence, bend(latent), stuck, linear, left, improved, apart)

    def _coherence(self, latent: Point, cost: float, lead: float) -> float:
        """How long momentum should last. `lead` is the ESS of the log density over the least of all.

        For a normal target, it is the time to cross the widest direction. A slow coordinate of any other
        diffuses faster the longer momentum lasts, until the energy, which only refreshing moves, is slowest.
        """
        crossing = max(1.0, _widest_scale(latent.position))
        if cost < _DIFFUSIVE_COST:
            return crossing
        return min(max(crossing, self.chains.coherence * lead**0.5), _LONGEST_COHERENCE * crossing)
