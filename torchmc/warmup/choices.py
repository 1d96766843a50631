"""The automatic choices between tail maps, flows and kernels, each made by running a trial."""

import math
from functools import partial
from typing import Literal

from torch import Tensor, nn

from torchmc.adaptation.elbo import fit_module
from torchmc.adaptation.heavy_tails import fit_tails
from torchmc.adaptation.variational import FittedFlow, divergence, fit_flow, whiten
from torchmc.execution.cost import tick_work
from torchmc.kernels import WALNUTS
from torchmc.warmup.trial import FIRST_WINDOW, Trial
from torchmc.warmup.window import Allowance, most_slices
from torchmc_flows import Point

FlowOption = bool | Literal["auto"] | nn.Module

# Costs are in gradients per effective draw of the slowest coordinate.
CHEAP = 4.0
_COSTLY = 300.0
_NORMAL_MISFIT = 0.15
NORMAL_BEND = 0.1
FLOW_WINDOW = 128
_FLOW_ATTEMPTS = 4
_TAIL_ATTEMPTS = 6
_FLOW_POINTS = 512
CLEAR_GAIN = 0.7  # A flow or a tree makes every tick dearer, and short windows are noisy.
_ANY_GAIN = 0.9
_SURPRISE, _SLIGHT_GAIN = 1.5, 0.25
# In eager operations: a fit's overhead, and its work for each coordinate.
_FLOW_FIT_WORK = 80_000
_FLOW_COORDINATE_WORK = 4000
_BASIS_ENTRIES = 20_000  # That a chain multiplies by, there and back, in one operation.
_TREE_ELEMENTS = 2**17  # WALNUTS holds dozens of copies of the chains.
LONGEST_WINDOW = 4096
_APART = "the chains sit in separate modes"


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
    return Trial.after(best.chains, fitted, seen).lengthen(allowance, max(best.window, FLOW_WINDOW))


def choose_tails(linear: Trial, allowance: Allowance) -> tuple[Trial, str]:
    """A tail map is cheap, and chains without one visit a heavy tail too seldom to show what it costs."""
    if linear.bend < NORMAL_BEND / 2:
        return linear, "none: the posterior is close to normal"
    best, why, engine = linear, "none: no heavy tail that a map would undo", linear.chains.engine
    for _ in range(_TAIL_ATTEMPTS):
        seen = best.seen(flow_slices(best.chains.like))
        if (found := engine.led(partial(fit_tails, engine, seen, best.geometry))) is None:
            break
        best, why = Trial.after(best.chains, found.fitted, seen), found.description
        best.lengthen(allowance, FLOW_WINDOW // 2)
        if best.cost <= CHEAP or allowance.left < FIRST_WINDOW:
            break
    return best, why


def _burden(trial: Trial) -> float:
    """The measured cost, tempered by the bend: a short window sees rare, costly visits only by luck."""
    dearer = 1.0
    if trial.fitted.rotated:  # In many dimensions, the dense basis is most of a tick.
        like = trial.chains.like
        dearer += (
            like.numel()
            * like.shape[1]
            / _BASIS_ENTRIES
            / tick_work(trial.chains.latent, trial.chains.state.point.position, compiled=True)
        )
    return (trial.cost * (0.3 + trial.bend) * dearer) ** 0.5


def _against_flow(trial: Trial, ess: float) -> str:
    """Why fitting a flow, or another one, would not pay; empty if it may."""
    position = trial.chains.like
    if trial.apart:
        return _APART
    if trial.cost <= CHEAP:
        return f"an effective draw takes only {trial.cost:.1f} gradients"
    if trial.bend < NORMAL_BEND or float(trial.misfit.max()) < _NORMAL_MISFIT:
        return "the posterior is close to normal"
    work = (
        trial.cost
        * ess
        / len(position)
        * tick_work(
            trial.chains.latent, trial.chains.state.point.position, trial.chains.engine.compile is True
        )
    )
    if trial.hierarchy and trial.loss(flow_slices(position)) < _SURPRISE * trial.promised:
        work *= (
            _SLIGHT_GAIN  # The flow fits new points as well as its own, so another would be much the same.
        )
    if work < _FLOW_FIT_WORK + _FLOW_COORDINATE_WORK * position.shape[1]:
        return "fitting one would take longer than sampling without"
    return ""


def _ruled_out(trial: Trial, allowance: Allowance, ess: float) -> str:
    """An unsettled window understates the cost, so a reason against a flow must outlast longer ones."""
    while reason := _against_flow(trial, ess):
        if trial.settled or trial.window >= LONGEST_WINDOW // 2 or allowance.left <= 0:
            break
        trial.advance(allowance)
    return reason


def _exposes(trial: Trial, best: Trial) -> bool:
    """Whether `trial` reached a region that `best` fits badly, so that `best` was cheap by missing it."""
    slices = flow_slices(best.chains.like)
    there = best.chains.engine.led(lambda: float(divergence(best.geometry, trial.seen(slices)).sum()))
    return there > _SURPRISE * best.loss(slices)


def choose_flow(linear: Trial, flow: FlowOption, allowance: Allowance, ess: float) -> tuple[Trial, str]:
    if flow is False:
        return linear, "none, as asked"
    if isinstance(flow, nn.Module):
        given = _flow_trial(linear, flow, allowance, forced=True) or linear
        return given, "the given flow, fitted by the evidence lower bound"
    if flow == "auto" and (reason := _ruled_out(linear, allowance, ess)):
        return linear, f"none: {reason}"
    best, failures = linear, 0
    for attempt in range(_FLOW_ATTEMPTS):
        forced = flow is True and not attempt
        if allowance.left < FIRST_WINDOW and not forced:
            break
        if (trial := _flow_trial(best, flow, allowance, forced)) is None:
            break
        exposed = best is not linear and _exposes(trial, best)
        failures += not exposed and _burden(trial) > CLEAR_GAIN * _burden(best)
        if forced or exposed or _burden(trial) < _burden(best) * (CLEAR_GAIN if best is linear else 1):
            best = trial
        best.lengthen(allowance, 2 * best.window)
        if failures == 2 or (failures and best.settled) or _ruled_out(best, allowance, ess):
            break
    if best is linear:
        return best, "none: no flow did better than the linear map"
    figures = f"{best.cost:.1f} gradients per effective draw, against {linear.cost:.1f} or more without"
    return best, f"{best.fitted.name}, {'as asked' if flow is True else 'kept'}: {figures}"


def choose_kernel(best: Trial, allowance: Allowance) -> tuple[Trial, str]:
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
    if rival.cost < CLEAR_GAIN * best.cost:
        return rival, f"WALNUTS: {rival.cost:.1f}, against GHMC's {cost}"
    return best, f"GHMC: {cost}, against {rival.cost:.1f} for WALNUTS"
