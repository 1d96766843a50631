"""The order of the stages, and the automatic choices between flows and kernels."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from torchmc.adaptation.variational import fit_flow, fit_module, whiten
from torchmc.execution.chains import Chains
from torchmc.execution.engine import Engine
from torchmc.kernels import GHMC, WALNUTS, Kernel
from torchmc.trees import each
from torchmc.warmup.explore import explore
from torchmc.warmup.trial import FIRST_WINDOW, Trial
from torchmc.warmup.window import Allowance, most_slices
from torchmc_flows import Linear, Point

FlowOption = bool | Literal["auto"] | nn.Module

# Costs are in gradients per effective draw of the slowest coordinate.
_CHEAP = 4.0
_COSTLY = 100.0
_NORMAL_MISFIT = 0.15
_CURVED_MISFIT = 0.5
_FLOW_WINDOW = 128
_FLOW_ATTEMPTS = 4
_FLOW_POINTS = 512
_LONGEST_WINDOW = 4096
_WATCHED = 256


class Tuned(NamedTuple):
    """Frozen chains; the transitions an effective draw takes; the latent coordinates to watch; and why."""

    chains: Chains
    correlation_time: float
    watched: Tensor
    choices: dict[str, str]


def _lengthen(trial: Trial, allowance: Allowance, window: int) -> Trial:
    while not trial.settled and trial.window < window and allowance.left > 0:
        trial.advance(allowance)
    return trial


def _flow_trial(best: Trial, flow: FlowOption, allowance: Allowance) -> Trial:
    engine, position = best.chains.engine, best.chains.state.point.position
    allowance.progress.warmup("fitting a flow", engine.evaluations)
    seen = best.seen(most_slices(position, math.ceil(_FLOW_POINTS / len(position))))
    if isinstance(flow, nn.Module):
        geometry, hierarchy = whiten(fit_module(engine, flow, best.linear), seen), None
    else:
        geometry, hierarchy = fit_flow(engine, seen, best.hierarchy)
    assert isinstance(geometry.inner, Linear)
    trial = Trial(engine, best.chains.kernel, geometry.inner, geometry.outer, seen)
    trial.hierarchy = hierarchy
    return _lengthen(trial, allowance, max(best.window, _FLOW_WINDOW))


def _burden(trial: Trial) -> float:
    """The measured cost, tilted by the misfit: a short window misses rare, costly visits to stiff places."""
    return trial.cost * (0.1 + float(trial.misfit.max())) ** 0.25


def _needs_flow(trial: Trial) -> bool:
    return trial.cost > _CHEAP and float(trial.misfit.max()) > _NORMAL_MISFIT


def _choose_flow(linear: Trial, flow: FlowOption, allowance: Allowance) -> tuple[Trial, str]:
    if flow is False:
        return linear, "none, as asked"
    if flow == "auto" and not _needs_flow(linear):
        return linear, f"none: the linear map alone takes {linear.cost:.1f} gradients per effective draw"
    if isinstance(flow, nn.Module):
        return _flow_trial(linear, flow, allowance), "the given flow, fitted by the evidence lower bound"
    best, failures = linear, 0
    for _ in range(_FLOW_ATTEMPTS):
        if allowance.left < FIRST_WINDOW and (flow == "auto" or best.flow is not None):
            break
        trial = _flow_trial(best, flow, allowance)
        if _burden(trial) > 0.7 * _burden(best):
            failures += 1
        if _burden(trial) < _burden(best) or (flow is True and best.flow is None):
            best = trial
        if best.settled and (failures or not _needs_flow(best)) or failures == 2:
            break
        _lengthen(best, allowance, 2 * best.window)
    if best.flow is None:
        return best, "none: the flows fitted did no better than the linear map"
    reason = "as asked" if flow is True else "kept"
    return (
        best,
        f"IAF, {reason}: {best.cost:.1f} gradients per effective draw, against {linear.cost:.1f} without",
    )


def _choose_kernel(best: Trial, allowance: Allowance) -> tuple[Trial, str]:
    if best.cost < _COSTLY or allowance.left < best.window:
        return best, f"GHMC: {best.cost:.1f} gradients per effective draw leave too little for a tree to gain"
    rival = Trial(best.chains.engine, WALNUTS(), best.linear, best.flow, best.seen(FIRST_WINDOW))
    rival.chains.step = min(best.chains.step, rival.chains.kernel.longest_step)
    rival.advance(allowance, best.window)
    winner, loser = (rival, best) if rival.cost < 0.7 * best.cost else (best, rival)
    first, second = (type(trial.chains.kernel).__name__ for trial in (winner, loser))
    return (
        winner,
        f"{first}: {winner.cost:.0f} gradients per effective draw, against {loser.cost:.0f} for {second}",
    )


def _describe(linear: Linear) -> str:
    if linear.rank == len(linear.scale):
        return "dense"
    if linear.rank:
        return f"diagonal plus rank {linear.rank}: held-out chains supported no more directions"
    return "diagonal: held-out chains supported no correlations"


def warm_up(
    engine: Engine, start: Point, kernel: Kernel | None, flow: FlowOption, allowance: Allowance
) -> Tuned:
    """With no `kernel`, one is chosen. A finite allowance is used up; otherwise warmup ends once settled."""
    point, linear, evidence, restarts = explore(engine, start, allowance)
    seen = evidence.batches[-1][1] if evidence.now else each(lambda t: t[None], point)
    seen = each(lambda past, now: torch.cat([past, now[None]]), seen, point)
    first = best = Trial(engine, kernel or GHMC(), linear, None, seen)
    best.evidence = evidence
    _lengthen(best, allowance, _FLOW_WINDOW // 2)
    if flow is False or float(best.misfit.max()) < _CURVED_MISFIT:
        _lengthen(best, allowance, _FLOW_WINDOW)
    choices = {}
    best, choices["flow"] = _choose_flow(best, flow, allowance)
    _lengthen(best, allowance, _LONGEST_WINDOW // 2)
    if kernel is None:
        best, choices["kernel"] = _choose_kernel(best, allowance)
    else:
        choices["kernel"] = f"{kernel}, as asked"
    _lengthen(best, allowance, _LONGEST_WINDOW)
    while 0 < allowance.left < math.inf:
        best.advance(allowance, int(allowance.left))
    choices["linear map"] = _describe(best.linear)
    if restarts := restarts + sum(trial.restarts for trial in {first, best}):
        choices["restarts"] = f"{restarts}: chains stuck where the mass is negligible joined the others"
    watched = best.misfit.topk(min(_WATCHED, len(best.misfit))).indices.sort().values
    return Tuned(best.chains, min(best.cost, best.window) / best.ticks_per_transition, watched, choices)
