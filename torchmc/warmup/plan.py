"""The order of the stages, and the automatic choices between flows and kernels."""

import math
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from torchmc.adaptation.heavy_tails import fit_tails
from torchmc.adaptation.hierarchy import Hierarchy
from torchmc.adaptation.variational import FittedFlow, divergence, fit_flow, fit_module, whiten
from torchmc.execution.chains import Chains
from torchmc.execution.engine import Engine, tick_work
from torchmc.kernels import GHMC, WALNUTS, Kernel
from torchmc.model.starts import is_finite
from torchmc.trees import each
from torchmc.warmup.explore import Explored
from torchmc.warmup.trial import FIRST_WINDOW, Trial, bend, linear_and_flow
from torchmc.warmup.window import Allowance, most_slices
from torchmc_flows import Bijection, Linear, Point

FlowOption = bool | Literal["auto"] | nn.Module

# Costs are in gradients per effective draw of the slowest coordinate.
_CHEAP = 4.0
_COSTLY = 300.0
_NORMAL_MISFIT = 0.15
_NORMAL_BEND = 0.1
_FLOW_WINDOW = 128
_FLOW_ATTEMPTS = 4
_TAIL_ATTEMPTS = 6
_FLOW_POINTS = 512
_CLEAR_GAIN = 0.7  # A flow or a tree makes every tick dearer, and short windows are noisy.
_ANY_GAIN = 0.9
_SURPRISE = 1.5
# In eager operations: a fit's overhead, and its work for each coordinate.
_FLOW_FIT_WORK = 80_000
_FLOW_COORDINATE_WORK = 4000
_BASIS_ENTRIES = 20_000  # That a chain multiplies by, there and back, in one operation.
_TREE_ELEMENTS = 2**17  # WALNUTS holds dozens of copies of the chains.
_LONGEST_WINDOW = 4096
_PARTING_TIMES = 3
_APART = "the chains sit in separate modes"
WATCHED = 256


class Tuned(NamedTuple):
    """Frozen chains, with the transitions and the gradients that an effective draw should take.

    `watched` are the latent coordinates furthest from normal; `hierarchy` is what the flow was built from,
    and `tails` the map that it ends with.
    """

    chains: Chains
    correlation_time: float
    cost: float
    watched: Tensor
    hierarchy: Hierarchy | None
    tails: Bijection | None
    choices: dict[str, str]


def _lengthen(trial: Trial, allowance: Allowance, window: int) -> Trial:
    while not trial.settled and trial.window < window and allowance.left > 0:
        trial.advance(allowance)
    return trial


def flow_slices(position: Tensor) -> int:
    """How many snapshots of the chains a flow is fitted to."""
    return most_slices(position, math.ceil(_FLOW_POINTS / len(position)))


def _fitted_flow(best: Trial, flow: FlowOption, seen: Point, allowance: Allowance) -> FittedFlow:
    engine = best.chains.engine
    allowance.progress.warmup("fitting a flow", engine.evaluations)
    if isinstance(flow, nn.Module):
        trained = fit_module(engine, flow, best.geometry)
        return FittedFlow(engine.led(lambda: whiten(trained, seen).linear), trained)
    return engine.led(lambda: fit_flow(engine, seen, best.hierarchy, best.tails))


def _flow_trial(best: Trial, flow: FlowOption, allowance: Allowance, forced: bool) -> Trial | None:
    """None if the flow is no closer to the very points that it was fitted to."""
    slices = flow_slices(best.chains.like)
    fitted = _fitted_flow(best, flow, seen := best.seen(slices), allowance)
    if not (forced or fitted.loss < _ANY_GAIN * best.loss(slices)):
        return None
    return _lengthen(_trial_of(fitted, best.chains, seen), allowance, max(best.window, _FLOW_WINDOW))


def _trial_of(fitted: FittedFlow, chains: Chains, seen: Point) -> Trial:
    return Trial(chains.engine, chains.kernel, fitted, seen)


def _choose_tails(linear: Trial, allowance: Allowance) -> tuple[Trial, str]:
    """A tail map is cheap, and chains without one visit a heavy tail too seldom to show what it costs."""
    if linear.bend < _NORMAL_BEND / 2:
        return linear, "none: the posterior is close to normal"
    best, why, engine = linear, "none: no heavy tail that a map would undo", linear.chains.engine
    for _ in range(_TAIL_ATTEMPTS):
        seen = best.seen(flow_slices(best.chains.like))
        if (found := engine.led(partial(fit_tails, engine, seen, best.geometry))) is None:
            break
        best, why = _trial_of(found.fitted, best.chains, seen), found.description
        _lengthen(best, allowance, _FLOW_WINDOW // 2)
        if best.cost <= _CHEAP or allowance.left < FIRST_WINDOW:
            break
    return best, why


def _burden(trial: Trial) -> float:
    """The measured cost, tempered by the bend: a short window sees rare, costly visits only by luck."""
    dearer = 1.0
    if trial.fitted.rotated:  # In many dimensions, the dense basis is most of a tick.
        like = trial.chains.like
        dearer += (
            like.numel() * like.shape[1] / _BASIS_ENTRIES / tick_work(trial.chains.latent, compiled=True)
        )
    return (trial.cost * (0.3 + trial.bend) * dearer) ** 0.5


def _against_flow(trial: Trial, ess: float) -> str:
    """Why fitting a flow, or another one, would not pay; empty if it may."""
    position = trial.chains.like
    if trial.apart:
        return _APART
    if trial.cost <= _CHEAP:
        return f"an effective draw takes only {trial.cost:.1f} gradients"
    if trial.bend < _NORMAL_BEND or float(trial.misfit.max()) < _NORMAL_MISFIT:
        return "the posterior is close to normal"
    if trial.hierarchy and trial.loss(flow_slices(position)) < _SURPRISE * trial.promised:
        return "the last one fits new points as well as its own"
    work = (
        trial.cost * ess / len(position) * tick_work(trial.chains.latent, trial.chains.engine.compile is True)
    )
    if work < _FLOW_FIT_WORK + _FLOW_COORDINATE_WORK * position.shape[1]:
        return "fitting one would take longer than sampling without"
    return ""


def _choose_flow(linear: Trial, flow: FlowOption, allowance: Allowance, ess: float) -> tuple[Trial, str]:
    if flow is False:
        return linear, "none, as asked"
    if isinstance(flow, nn.Module):
        given = _flow_trial(linear, flow, allowance, forced=True) or linear
        return given, "the given flow, fitted by the evidence lower bound"
    # An unsettled window understates the cost, so it cannot rule a flow out.
    while flow == "auto" and (reason := _against_flow(linear, ess)):
        if linear.settled or linear.window >= _LONGEST_WINDOW // 2 or allowance.left <= 0:
            return linear, f"none: {reason}"
        linear.advance(allowance)
    best, failures = linear, 0
    for attempt in range(_FLOW_ATTEMPTS):
        forced = flow is True and not attempt
        if allowance.left < FIRST_WINDOW and not forced:
            break
        trial = _flow_trial(best, flow, allowance, forced) or best
        failures += _burden(trial) > _CLEAR_GAIN * _burden(best)
        if forced or _burden(trial) < _burden(best) * (_CLEAR_GAIN if best is linear else 1):
            best = trial
        _lengthen(best, allowance, 2 * best.window)
        if failures == 2 or (failures and best.settled) or _against_flow(best, ess):
            break
    if best is linear:
        return best, "none: no flow did better than the linear map"
    figures = f"{best.cost:.1f} gradients per effective draw, against {linear.cost:.1f} or more without"
    return best, f"IAF, {'as asked' if flow is True else 'kept'}: {figures}"


def _choose_kernel(best: Trial, allowance: Allowance) -> tuple[Trial, str]:
    cost = f"{best.cost:.1f} gradients per effective draw"
    if best.apart:
        return best, f"GHMC: {_APART}"
    if best.cost < _COSTLY:
        return best, f"GHMC: {cost} leave too little for a tree to gain"
    if allowance.left < best.window or best.chains.state.point.position.numel() > _TREE_ELEMENTS:
        return best, f"GHMC: {cost}, and no room to try WALNUTS"
    rival = Trial(best.chains.engine, WALNUTS(), best.fitted, best.seen(FIRST_WINDOW))
    rival.chains.step = min(best.chains.step, rival.chains.kernel.longest_step)
    rival.advance(allowance, best.window)
    if rival.cost < _CLEAR_GAIN * best.cost:
        return rival, f"WALNUTS: {rival.cost:.1f}, against GHMC's {cost}"
    return best, f"GHMC: {cost}, against {rival.cost:.1f} for WALNUTS"


def _describe(linear: Linear) -> str:
    if linear.rank == len(linear.scale):
        return "dense"
    if linear.rank:
        return f"diagonal plus rank {linear.rank}: held-out chains supported no more directions"
    return "diagonal: held-out chains supported no correlations"


def warm_up(
    engine: Engine,
    explored: Explored,
    kernel: Kernel | None,
    flow: FlowOption,
    allowance: Allowance,
    ess: float,
) -> Tuned:
    """With no `kernel`, one is chosen. A finite allowance is used up; otherwise warmup ends once settled."""
    seen, _, linear, evidence, restarts = explored
    if kernel and not kernel.whitened:
        linear, flow = Linear.diagonal(torch.zeros_like(linear.shift), torch.ones_like(linear.shift)), False
    first = best = Trial(engine, kernel or GHMC(), FittedFlow(linear, None), seen)
    best.evidence = evidence
    _lengthen(best, allowance, _FLOW_WINDOW // 2)
    choices = {}
    if flow is not False and best.window:
        best, choices["tail map"] = _choose_tails(best, allowance)
    best, choices["flow"] = _choose_flow(best, flow, allowance, ess)
    _lengthen(best, allowance, _LONGEST_WINDOW // 2)
    if kernel is None:
        best, choices["kernel"] = _choose_kernel(best, allowance)
    else:
        choices["kernel"] = f"{kernel}, as asked"
    _lengthen(best, allowance, _LONGEST_WINDOW)
    while 0 < allowance.left < math.inf:
        best.advance(allowance, int(allowance.left))
    if restarts := restarts + sum(trial.restarts for trial in {first, best}):
        choices["restarts"] = f"{restarts}: chains stuck where the mass is negligible joined the others"
    return _frozen(best, choices)


def _frozen(trial: Trial, choices: dict[str, str]) -> Tuned:
    if len(trial.linear.stretch) < len(trial.linear.scale):
        # The map is final, so the columns that kept its shape fixed need no longer be multiplied by.
        trial.linear = trial.linear.trimmed()
        trial.chains.geometry = trial.geometry
        trial.chains.bind(trial.chains.state.point)
    watched = trial.misfit.topk(min(WATCHED, len(trial.misfit))).indices.sort().values
    cost = min(trial.cost, max(1, trial.window) * trial.chains.gradients_per_tick)
    choices = {"linear map": _describe(trial.linear)} | {
        k: v for k, v in choices.items() if k != "linear map"
    }
    return Tuned(
        trial.chains,
        cost / trial.gradients_per_transition,
        cost,
        watched,
        trial.hierarchy,
        trial.tails,
        choices,
    )


def multiplied(tuned: Tuned, count: int, allowance: Allowance) -> Tuned:
    """Copy the tuned chains up to `count`, and run the copies until they have parted ways."""
    chains = tuned.chains
    chains.start(each(lambda t: t[torch.arange(count, device=t.device) % len(t)], chains.point))
    ticks = math.ceil(_PARTING_TIMES * tuned.cost / chains.gradients_per_tick)
    for done in range(0, ticks, chains.longest_block):
        chains.advance(min(chains.longest_block, ticks - done), ticks - done)
        allowance.progress.warmup("spreading", chains.engine.evaluations)
    return tuned


def warm_start(tuned: Tuned, allowance: Allowance) -> Tuned | None:
    """Carry tuning over to a model that has changed; None if it no longer suits."""
    chains = tuned.chains
    if chains.engine.ranks.any(not is_finite(chains.state.point).all()):
        return None
    fitted = FittedFlow(*linear_and_flow(chains.geometry), tuned.hierarchy, tuned.tails)
    trial = _trial_of(fitted, chains, each(lambda t: t[None], chains.point))
    trial.chains.coherence = chains.coherence
    bearable = 2 * max(_CHEAP, tuned.cost)
    trial.advance(allowance)
    _lengthen(trial, allowance, max(2 * _FLOW_WINDOW, int(4 * bearable)))
    if not trial.settled or trial.cost > bearable:
        return None
    why = f"kept the earlier tuning: {trial.cost:.1f} gradients per effective draw"
    return _frozen(trial, tuned.choices | {"warm start": why})


def retune(tuned: Tuned, positions: Tensor, cost: float, allowance: Allowance) -> Tuned | None:
    """Fit a flow to `positions` `[time, chain, d]` that a run of this `cost` met; None if no better."""
    chains = tuned.chains
    allowance.progress.warmup("fitting a flow", chains.engine.evaluations)
    points = chains.engine.led(lambda: chains.engine.evaluate(positions.flatten(0, 1), positions.shape[1]))
    seen = each(lambda old, now: torch.cat([old, now]).view(-1, *now.shape), points, chains.point)

    def better_fit() -> FittedFlow | None:
        if bend(seen) < _NORMAL_BEND:
            return None
        fit = fit_flow(chains.engine, seen, tuned.hierarchy, tuned.tails)
        gain = divergence(fit.geometry, seen).sum() / divergence(chains.geometry, seen).sum()
        return fit if gain < _CLEAR_GAIN else None

    if (fitted := chains.engine.led(better_fit)) is None:
        return None
    trial = _trial_of(fitted, chains, seen)
    trial.advance(allowance, 2 * FIRST_WINDOW)
    _lengthen(trial, allowance, _LONGEST_WINDOW)
    if trial.cost > max(2 * _CHEAP, 2 * tuned.cost, _CLEAR_GAIN * cost):
        return None
    why = f"IAF, fitted where a first run went slowly: {trial.cost:.1f} gradients per effective draw"
    return _frozen(trial, tuned.choices | {"flow": why})
