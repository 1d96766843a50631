"""The order of warmup's stages, from a cold start, a changed model or a slow run."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchmc.adaptation.hierarchy import Hierarchy
from torchmc.adaptation.variational import FittedFlow, divergence, fit_flow
from torchmc.execution.chains import Chains
from torchmc.execution.engine import Engine
from torchmc.kernels import GHMC, Kernel
from torchmc.model.starts import is_finite
from torchmc.trees import each
from torchmc.warmup.choices import (
    CHEAP,
    CLEAR_GAIN,
    FLOW_WINDOW,
    LONGEST_WINDOW,
    NORMAL_BEND,
    FlowOption,
    choose_flow,
    choose_kernel,
    choose_tails,
)
from torchmc.warmup.explore import Explored
from torchmc.warmup.trial import FIRST_WINDOW, Trial, bend, linear_and_flow
from torchmc.warmup.window import Allowance
from torchmc_flows import Bijection, Linear

_PARTING_TIMES = 3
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
    best.lengthen(allowance, FLOW_WINDOW // 2)
    choices = {}
    if flow is not False and best.window:
        best, choices["tail map"] = choose_tails(best, allowance)
    best, choices["flow"] = choose_flow(best, flow, allowance, ess)
    best.lengthen(allowance, LONGEST_WINDOW // 2)
    if kernel is None:
        best, choices["kernel"] = choose_kernel(best, allowance)
    else:
        choices["kernel"] = f"{kernel}, as asked"
    best.lengthen(allowance, LONGEST_WINDOW)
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
    trial = Trial.after(chains, fitted, each(lambda t: t[None], chains.point))
    trial.chains.coherence = chains.coherence
    bearable = 2 * max(CHEAP, tuned.cost)
    trial.advance(allowance)
    trial.lengthen(allowance, max(2 * FLOW_WINDOW, int(4 * bearable)))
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
        if bend(seen) < NORMAL_BEND:
            return None
        fit = fit_flow(chains.engine, seen, tuned.hierarchy, tuned.tails)
        gain = divergence(fit.geometry, seen).sum() / divergence(chains.geometry, seen).sum()
        return fit if gain < CLEAR_GAIN else None

    if (fitted := chains.engine.led(better_fit)) is None:
        return None
    trial = Trial.after(chains, fitted, seen)
    trial.advance(allowance, 2 * FIRST_WINDOW)
    trial.lengthen(allowance, LONGEST_WINDOW)
    if trial.cost > max(2 * CHEAP, 2 * tuned.cost, CLEAR_GAIN * cost):
        return None
    why = (
        f"{fitted.name}, fitted where a first run went slowly: {trial.cost:.1f} gradients per effective draw"
    )
    return _frozen(trial, tuned.choices | {"flow": why})
